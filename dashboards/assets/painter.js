// Lays out and paints a scene from scenes.py. Text from a trace only ever reaches fillText and textContent.
"use strict";

gpuscope.duration = (ns, digits = 3) => {
  const [unit, size] = [["s", 1e9], ["ms", 1e6], ["us", 1e3]].find(([, size]) => Math.abs(ns) >= size) ?? ["ns", 1];
  return `${Number((ns / size).toPrecision(digits))} ${unit}`;
};

gpuscope.Painter = class {
  static AXIS = 24;
  static HEIGHTS = { path: 26, mark: 16, host: 16, device: 24 };
  static DIMMED = 0.16;

  constructor(data, room) {
    this.data = data;
    this.gutter = data.roomy ? 92 : 178;
    this.inks = data.shades.map(([, colour]) => this.channels(colour))
      .map(([r, g, b]) => (0.299 * r + 0.587 * g + 0.114 * b > 145 ? "#141a26" : "#fff"));
    this.layOut(1);
    // With few tracks, they grow into the room that there is.
    if (!data.roomy) this.layOut(Math.max(1, Math.min(room / this.height, 1.45)));
  }

  channels(colour) {
    return [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
  }

  // Each row gets `y` and `height`. The axis and the critical path stay put; the rest scrolls.
  layOut(growth) {
    const { tracks, unfolded, gauges = [], roomy } = this.data;
    const { AXIS, HEIGHTS } = this.constructor;
    const few = new Set(tracks.map((track) => track.rank)).size <= 10;
    let y = AXIS + 5;
    this.ranks = [];
    this.rows = [];
    this.pinned = AXIS;
    const add = (row, least, gap) => {
      const height = Math.floor(least * growth);
      this.rows.push(Object.assign(row, { y, height }));
      y += height + gap;
    };
    tracks.forEach((track, place) => {
      const ranked = unfolded && track.rank !== null;
      track.folded = ranked && !unfolded.includes(track.rank);
      if (ranked && track.rank !== tracks[place - 1]?.rank) {
        this.ranks.push({ rank: track.rank, y, folded: track.folded });
        y += track.folded ? 3 : 22;
      }
      if (roomy && place && track.kind === "path") y += 10;
      if (track.folded) add(track, (track.kind === "host" ? 4 : 7) + 2 * few, 2);
      else if (track.minor) {
        // A thread that makes no calls has one line for all its tracks.
        const own = tracks.filter((each) => each.rank === track.rank && each.thread === track.thread);
        track.first = track === own[0];
        add(track, Math.max(12 / own.length, 3), track === own.at(-1) ? 3 : 1);
      } else add(track, HEIGHTS[track.kind] + (roomy ? 4 : 0), track.kind === "device" ? 5 : 4);
      if (unfolded && !ranked) {
        track.pinned = true;
        this.pinned = y += 2;
      }
      if (ranked && track.rank !== tracks[place + 1]?.rank) {
        for (const gauge of gauges) if (gauge.rank === track.rank) add(gauge, 26, 4);
        this.ranks.at(-1).end = y = Math.max(y + 1, this.ranks.at(-1).y + 20);
      }
    });
    this.height = y + 2;
  }

  // The merged columns as an image one pixel high, which stretches at no cost while the view moves.
  strip(track) {
    if (track.image) return track.image;
    track.bytes = Uint8Array.from(atob(track.merged), (character) => character.charCodeAt(0));
    const pixels = new ImageData(track.bytes.length / 2, 1);
    const colours = this.data.shades.map(([, colour]) => this.channels(colour));
    for (let column = 0; column < pixels.width; column++) {
      const shade = track.bytes[2 * column], cover = track.bytes[2 * column + 1];
      pixels.data.set(colours[shade & 127], 4 * column);
      pixels.data[4 * column + 3] = cover && Math.max(cover, 90) * (shade & 128 ? this.constructor.DIMMED : 1);
    }
    track.image = new OffscreenCanvas(pixels.width, 1);
    track.image.getContext("2d").putImageData(pixels, 0, 0);
    return track.image;
  }

  paint(pen, { width, height, scroll, range, theme }) {
    const scale = (width - this.gutter) / (range[1] - range[0]);
    const x = (time) => Math.max(-9, Math.min(width + 9, this.gutter + (time - range[0]) * scale));
    const top = (row) => row.y - (row.pinned ? 0 : scroll);
    const shown = this.rows.filter((row) => top(row) + row.height > 0 && top(row) < height);
    Object.assign(this, { pen, width, range, theme, scale, x, top });
    pen.textBaseline = "middle";
    pen.imageSmoothingEnabled = false;
    this.font(11);
    this.fill(theme.card, 0, 0, width, height);
    for (const tick of this.ticks()) this.fill(theme.line, Math.round(x(tick.time)), 0, 1, height);
    for (const row of shown) if (!row.pinned) this.row(row);
    this.trail();
    this.selection();
    this.fill(theme.card, 0, 0, this.gutter, height);
    for (const row of shown) if (!row.pinned && !row.folded) this.title(row);
    for (const rank of this.ranks) this.rank(rank, rank.y - scroll);
    this.fill(theme.sunk, 0, 0, width, this.pinned);
    for (const row of shown.filter((row) => row.pinned)) {
      this.row(row);
      this.fill(theme.sunk, 0, 0, this.gutter, this.pinned);
      this.title(row);
    }
    this.font(11);
    for (const tick of this.ticks()) {
      this.fill(theme.strong, Math.round(x(tick.time)), 6, 1, 18);
      this.text(theme.soft, tick.label, x(tick.time) + 4, 13, width - x(tick.time), true);
    }
    this.text(theme.soft, `${gpuscope.duration(range[1] - range[0])}${this.data.roomy ? "" : " in view"}`, 10, 13);
  }

  font(size, weight = 400) {
    this.pen.font = `${weight} ${size}px ${this.theme.font}`;
  }

  fill(colour, ...box) {
    this.pen.fillStyle = colour;
    this.pen.fillRect(...box);
  }

  // Cut to fit the room, or with `whole` left out if it does not.
  text(colour, words, x, y, room = Infinity, whole = false) {
    const needed = this.pen.measureText(words).width;
    if (needed > room) {
      const fits = Math.floor((words.length * room) / needed) - 2;
      if (whole || fits < 5) return;
      words = `${words.slice(0, fits)}\u2026`;
    }
    this.pen.fillStyle = colour;
    this.pen.fillText(words, x, y);
  }

  ticks() {
    const [from, to] = this.range, rough = Math.max(85 / this.scale, 1), power = 10 ** Math.floor(Math.log10(rough));
    const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough), ticks = [];
    const [unit, size] = [["s", 1e9], ["ms", 1e6]].find(([, size]) => Math.abs(to) >= 2 * size) ?? ["us", 1e3];
    const decimals = Math.max(0, Math.round(Math.log10(size)) - Math.floor(Math.log10(step) + 1e-9));
    for (let time = Math.ceil(from / step) * step; time <= to && ticks.length < 100; time += step) {
      ticks.push({ time, label: `${(time / size).toFixed(decimals)} ${unit}` });
    }
    return ticks;
  }

  row(row) {
    if (row.values) return this.gauge(row);
    const { pen, data, x } = this, y = this.top(row);
    if (row.merged) {
      const left = this.gutter + (data.range[0] - this.range[0]) * this.scale;
      pen.drawImage(this.strip(row), left, y, (data.range[1] - data.range[0]) * this.scale, row.height);
    }
    this.font(11);
    for (let i = 0; i < row.start.length; i++) {
      const left = Math.max(x(row.start[i]), this.gutter), wide = x(row.start[i] + row.length[i]) - left;
      if (wide < 0 || left > this.width) continue;
      const lit = !row.lit || row.lit[i], least = row.lit && lit ? 1.5 : 0.8;
      pen.globalAlpha = lit ? 1 : this.constructor.DIMMED;
      const colour = data.shades[row.shade[i]][1];
      // The path has no gaps, and whole pixels keep seams from showing between its pieces.
      if (row.kind === "path") this.fill(colour, Math.round(left), y, Math.round(left + wide) - Math.round(left) - (wide > 30), row.height);
      else this.fill(colour, left, y, wide > 4 ? wide - 0.75 : Math.max(wide, least), row.height);
      pen.globalAlpha = 1;
      if (wide > 30 && !row.folded && row.height > 11) {
        const ink = lit ? this.inks[row.shade[i]] : this.theme.soft;
        this.text(ink, data.labels[row.label[i]], left + 4, y + row.height / 2 + 0.5, wide - 8);
      }
    }
  }

  // A reading holds until the next.
  gauge(row) {
    const { pen, x } = this, bottom = this.top(row) + row.height;
    row.values.forEach((value, i) => {
      const left = x(row.times[i]), wide = x(row.times[i + 1] ?? row.end) - left, high = (row.height * value) / row.top;
      pen.globalAlpha = 0.18;
      this.fill(this.theme.accent, left, bottom - high, wide, high);
      pen.globalAlpha = 1;
      this.fill(this.theme.accent, left, bottom - high, wide, 1.5);
    });
  }

  title(row) {
    const bold = row.kind === "path", colour = bold || row.kind === "device" ? this.theme.text : this.theme.soft;
    const left = row.rank === null ? 10 : 22;
    this.font(bold ? 12 : 11, bold ? 650 : 400);
    if (row.minor) return row.first && this.text(colour, `thread ${row.thread}`, left, this.top(row) + 6, this.gutter - left - 4);
    this.text(colour, row.title, left, this.top(row) + row.height / 2, this.gutter - left - 4);
  }

  rank({ rank, folded, y: from, end }, y) {
    this.fill(this.theme.line, 0, y - 1, this.width, 1);
    this.font(12, 650);
    const middle = y + (folded ? (end - from) / 2 : 11);
    if (this.data.live) this.text(this.theme.soft, folded ? "\u25b8" : "\u25be", 9, middle);
    this.text(this.theme.text, `Rank ${rank}`, 22, middle);
  }

  // The critical path: a line under whatever it runs through, and a thread where it changes track.
  trail() {
    const { pen, x, data: { trail, tracks } } = this;
    if (!trail) return;
    const under = (i) => this.top(tracks[trail.track[i]]) + tracks[trail.track[i]].height;
    const crossings = trail.exact && trail.track.filter((_, i) => x(trail.end[i]) > this.gutter && x(trail.start[i]) < this.width).length;
    trail.track.forEach((_, i) => {
      const left = x(trail.start[i]);
      pen.globalAlpha = 1;
      this.fill(this.theme.text, left, under(i), Math.max(x(trail.end[i]) - left, 0.5), 2.5);
      if (i && trail.exact && trail.end[i - 1] === trail.start[i]) {
        pen.globalAlpha = Math.max(0.08, Math.min(0.6, 14 / crossings));
        this.fill(this.theme.text, left - 0.5, under(i - 1) + 1, 1, under(i) - under(i - 1));
      }
    });
    pen.globalAlpha = 1;
  }

  selection() {
    const { pen, x, data: { selected, launch, tracks } } = this;
    if (!selected) return;
    const row = tracks[selected.track], y = this.top(row), left = x(selected.start);
    for (const [colour, line] of [[this.theme.card, 5], [this.theme.accent, 2.5]]) {
      Object.assign(pen, { strokeStyle: colour, lineWidth: line });
      pen.strokeRect(left - 1.5, y - 1.5, x(selected.end) - left + 3, row.height + 3);
    }
    if (!launch) return;
    const from = [x(launch.time), this.top(tracks[launch.track]) + tracks[launch.track].height / 2];
    pen.lineWidth = 1.5;
    pen.beginPath();
    pen.arc(...from, 2.5, 0, 2 * Math.PI);
    pen.moveTo(...from);
    pen.bezierCurveTo(from[0], y - 2, left, from[1], left, y - 2);
    pen.stroke();
  }
};
