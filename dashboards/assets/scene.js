// Pans, zooms and selects on a scene. A live one asks the server again for whatever comes into view.
"use strict";

gpuscope.widget("[data-scene]", (host) => {
  const NARROWEST_NS = 200, DRAG_PX = 4;
  const canvas = host.appendChild(document.createElement("canvas"));
  const spacer = host.appendChild(document.createElement("div"));
  const tip = Object.assign(host.appendChild(document.createElement("div")), { className: "tooltip", hidden: true });
  const room = () => Math.max(innerHeight - 265, 360);
  let painter = new gpuscope.Painter(JSON.parse(host.dataset.scene), room());
  let range = painter.data.range, frame = 0, fetching = false, stale = false, drag = null, clicked = false;
  const { bounds, live } = painter.data;
  const view = () => new URLSearchParams(location.search).get("view");
  const ownView = view();

  function paint() {
    frame = 0;
    if (!host.isConnected) return;
    const style = getComputedStyle(host), colour = (name) => style.getPropertyValue(`--${name}`);
    const names = ["card", "sunk", "line", "text", "soft", "accent"];
    const theme = { ...Object.fromEntries(names.map((name) => [name, colour(name)])), strong: colour("line-strong") };
    const height = Math.min(painter.height, room());
    host.style.height = `${height + 2}px`;
    spacer.style.height = `${painter.height - height}px`;
    const width = host.clientWidth, pen = canvas.getContext("2d");
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    pen.scale(devicePixelRatio, devicePixelRatio);
    painter.paint(pen, { width, height, scroll: host.scrollTop, range, theme: { ...theme, font: style.fontFamily } });
    if (live) gpuscope.lastScene = { range: String(range), scroll: host.scrollTop };
    // What is on the screen in full detail, for whoever waits for it.
    host.dataset.painted = painter.data.range.join(" ");
  }
  const repaint = () => (frame ||= requestAnimationFrame(paint));

  // One request at a time: a fast wheel is answered for where it stopped, and not for each notch.
  async function refresh(changes = {}, part = null) {
    if (!host.isConnected || view() !== ownView) return;
    stale = fetching;
    if (!fetching || Object.keys(changes).length) gpuscope.update({ from: range[0], to: range[1], ...changes }, part);
    if (fetching) return;
    fetching = true;
    host.classList.add("loading");
    try {
      const answer = await fetch(`scene${location.search}&columns=${Math.round(host.clientWidth - painter.gutter)}`);
      if (answer.ok) painter = new gpuscope.Painter(await answer.json(), room());
    } catch {
      say("The server does not answer.", host.getBoundingClientRect());
    }
    fetching = false;
    host.classList.remove("loading");
    if (!stale) follow();
    repaint();
    if (stale) refresh();
  }

  function show(from, to) {
    const spare = live ? (bounds[1] - bounds[0]) / 50 : 0, [first, last] = [bounds[0] - spare, bounds[1] + spare];
    const width = Math.min(Math.max(to - from, NARROWEST_NS), last - first);
    from = Math.max(first, Math.min((from + to - width) / 2, last - width));
    range = [Math.round(from), Math.round(from + width)];
    tip.hidden = true;
    repaint();
    if (live) refresh();
  }
  const zoom = (factor, at = (range[0] + range[1]) / 2) => show(at + (range[0] - at) * factor, at + (range[1] - at) * factor);
  const pan = (ns) => show(range[0] + ns, range[1] + ns);
  const timeAt = (x) => range[0] + (Math.max(x, painter.gutter) - painter.gutter) / painter.scale;

  function under({ offsetX: x, offsetY }) {
    const pinned = offsetY < painter.pinned, y = offsetY + (pinned ? 0 : host.scrollTop), time = timeAt(x);
    const row = painter.rows.find((row) => !row.pinned === !pinned && y >= row.y - 1 && y <= row.y + row.height + 1);
    if (x < painter.gutter) return { row, rank: !pinned && painter.ranks.find((rank) => y >= rank.y && y < rank.end) };
    if (!row) return {};
    if (row.values) return { row, reading: row.values[row.times.findLastIndex((each) => each <= time)] };
    let slice, nearest = 2 / painter.scale;
    row.start.forEach((start, i) => {
      const distance = Math.max(start - time, time - start - row.length[i], 0);
      if (distance < nearest) [slice, nearest] = [i, distance];
    });
    const [from, to] = painter.data.range, column = Math.floor((row.bytes?.length / 2) * ((time - from) / (to - from)));
    if (nearest > 0 && row.bytes?.[2 * column + 1]) return { row, time, mostly: row.bytes[2 * column] & 127 };
    return { row, slice };
  }

  function describe({ row, rank, slice, mostly, reading }) {
    const { labels, shades } = painter.data;
    if (rank) return row && !row.folded ? row.title : null;
    if (reading !== undefined) return `${row.title}\n${reading} ${row.unit}`;
    if (mostly !== undefined) return `Mostly ${shades[mostly][0]}\nToo short to show one by one.${live ? " Click to zoom in." : ""}`;
    if (slice === undefined) return null;
    const where = row.folded ? `, rank ${row.rank}` : "";
    return `${labels[row.label[slice]]}\n${gpuscope.duration(row.length[slice])}, ${shades[row.shade[slice]][0]}${where}`;
  }

  function say(words, { x, y }) {
    tip.hidden = !words;
    tip.textContent = words;
    tip.style.left = `${Math.min(x + 14, innerWidth - tip.offsetWidth - 20)}px`;
    tip.style.top = `${Math.min(y + 16, innerHeight - tip.offsetHeight - 8)}px`;
  }

  function click(event) {
    const { row, rank, slice, mostly, time } = under(event), { unfolded } = painter.data;
    if (rank) {
      const others = unfolded.filter((each) => each !== rank.rank);
      refresh({ unfold: rank.folded ? [...others, rank.rank] : others });
    } else if (mostly !== undefined) zoom(0.1, time);
    else if (pickable(row, slice)) {
      const op = row.op[slice], name = painter.data.names[row.label[slice]];
      const stretch = [name, row.start[slice], row.rank, row.thread].filter((part) => part !== null).join("_");
      clicked = true;
      refresh({ op: op < 0 ? null : op, host: op < 0 ? stretch : null, near: null, unfold: unfolded }, "detail");
    }
  }
  const pickable = (row, slice) => slice !== undefined && (row.op[slice] >= 0 || row.kind === "host");

  // The Step and Layer boxes say where the view is.
  const box = (name) => host.parentElement?.querySelector(`[data-box=${name}]`);
  function fill(select, key, options, value) {
    if (!select) return;
    if (select.filledFor !== key) select.replaceChildren(...options().map(([value, words, hidden]) => Object.assign(new Option(words, value), { hidden })));
    Object.assign(select, { filledFor: key, value });
  }
  function follow() {
    const { rank, steps, step, layers, layer } = painter.data.whereabouts;
    fill(box("step"), rank, () => [["several", "Several steps", true], ["none", "Between steps", true], ["all", "Whole trace"], ...steps], step);
    fill(box("layer"), layers, () => [["all", "All layers"], ...Array.from({ length: layers }, (_, i) => [i, `layer ${i}`])], layer);
    box("layer")?.toggleAttribute("disabled", !layers);
  }

  function wirePage(signal) {
    const place = () => ({ from: range[0], to: range[1], unfold: painter.data.unfolded });
    const afresh = { from: null, to: null, op: null, host: null, near: null };
    const page = host.closest(".split"), aside = page.querySelector("aside");
    // React keeps these elements when it draws the page again, and only the scene is new.
    const on = (type, selector, act) => page.addEventListener(type, ({ target }) => {
      if (host.isConnected && target.closest(selector)) act(target.closest(selector));
    }, { signal });
    on("change", "[data-box]", ({ dataset, value }) => {
      const layer = dataset.box === "layer" ? value : null;
      gpuscope.update({ ...place(), ...afresh, evidence: null, line: null, step: box("step").value, layer }, "page");
    });
    // The view may rest on a selection that a search or a link is about to drop.
    on("input", ".toolbar input", () => gpuscope.update(place()));
    on("click", "aside a", () => gpuscope.update(place()));
    on("click", "[data-nearest]", () => gpuscope.update({ ...place(), ...afresh, near: Math.round((range[0] + range[1]) / 2) }, "page"));
    on("click", "[data-zoom]", ({ dataset }) => (Number(dataset.zoom) ? zoom(Number(dataset.zoom)) : show(...bounds)));
    const redrawn = new MutationObserver(() => {
      if (clicked) aside.querySelector(".picked")?.scrollIntoView({ block: "nearest" });
      clicked = false;
    });
    redrawn.observe(aside, { childList: true, characterData: true, subtree: true });
    signal.addEventListener("abort", () => redrawn.disconnect());
    aside.scrollTop = 0;
    follow();
  }

  canvas.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    drag = { x: event.clientX, range, moved: false };
    canvas.setPointerCapture(event.pointerId);
  });
  canvas.addEventListener("pointermove", (event) => {
    if (!drag) {
      const found = under(event);
      canvas.style.cursor = live && (found.rank || pickable(found.row, found.slice)) ? "pointer" : "";
      return say(describe(found), event);
    }
    drag.moved ||= Math.abs(event.clientX - drag.x) > DRAG_PX;
    if (drag.moved) show(...drag.range.map((time) => time - (event.clientX - drag.x) / painter.scale));
  });
  canvas.addEventListener("pointerup", (event) => {
    if (live && drag && !drag.moved) click(event);
    drag = null;
  });
  canvas.addEventListener("pointercancel", () => (drag = null));
  canvas.addEventListener("pointerleave", () => (tip.hidden = true));
  canvas.addEventListener("dblclick", (event) => {
    const { row, slice, rank } = under(event);
    if (slice !== undefined) show(row.start[slice] - row.length[slice] / 10, row.start[slice] + row.length[slice] * 1.1);
    else if (!live && !rank) show(...bounds);
  });
  canvas.addEventListener("wheel", (event) => {
    const sideways = event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY);
    if (event.ctrlKey || event.metaKey) zoom(Math.exp(Math.max(-50, Math.min(event.deltaY, 50)) / 120), timeAt(event.offsetX));
    else if (sideways) pan((event.deltaX || event.deltaY) / painter.scale);
    else return;
    event.preventDefault();
  }, { passive: false });

  const gone = new AbortController(), { signal } = gone;
  document.addEventListener("keydown", (event) => {
    const mine = document.activeElement === host || host.matches(":hover") || live;
    if (!mine || !host.isConnected || event.ctrlKey || event.metaKey || event.altKey || event.target.closest("input, select, [role=listbox]")) return;
    const step = (range[1] - range[0]) / 8;
    ({ w: () => zoom(0.7), s: () => zoom(1 / 0.7), a: () => pan(-step), d: () => pan(step) })[event.key.toLowerCase()]?.();
  }, { signal });
  for (const type of ["resize", "gpuscope-theme"]) addEventListener(type, repaint, { signal });
  host.addEventListener("scroll", repaint);
  new ResizeObserver(() => (host.isConnected ? repaint() : gone.abort())).observe(host);

  const before = gpuscope.lastScene;
  paint();
  if (live) wirePage(signal);
  const { selected, tracks } = painter.data, opened = painter.ranks.find((rank) => !rank.folded);
  const bottom = selected ? tracks[selected.track].y + 60 : opened?.end;
  if (live && before?.range === String(range)) host.scrollTop = before.scroll;
  else if (bottom > host.clientHeight) {
    const rank = painter.ranks.findLast((rank) => rank.y < bottom - 60) ?? opened;
    host.scrollTop = Math.max(rank.y - painter.pinned, selected ? bottom - host.clientHeight : 0);
  }
});
