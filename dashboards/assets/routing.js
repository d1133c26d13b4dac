// The URL is the only state. Links and controls change it, and the server draws whatever it says.
"use strict";

(() => {
  const touched = new Set();
  const RETRY_MS = 2000;
  let requests = 0, pending = null;
  function query(part) {
    pending = part;
    return { search: location.search, request: ++requests };
  }

  // Dash drops an answer once the same part is asked for again. Between the two parts, that is done here.
  function redraw(part, polling = false) {
    if (pending === "page" || document.body.classList.contains("stale")) part = "page";
    // Dash's own mark goes with the first answer, though a later request is still out.
    if (!polling) document.body.dataset.outdated = part;
    if (part === "page" && pending === "detail" && document.getElementById("detail")) {
      dash_clientside.set_props("detail-query", { data: null });
    }
    dash_clientside.set_props(part === "page" ? "query" : "detail-query", { data: query(part) });
  }

  // Dash calls this as each callback ends. On a failure it would leave the old figures, and say nothing.
  gpuscope.answered = (callback, { error, payload }) => {
    // A failure does not say which request it was.
    const request = error ? requests : payload?.inputs[0]?.value?.request;
    if (callback.clientside_function || request !== requests) return;
    pending = null;
    delete document.body.dataset.outdated;
    document.body.classList.toggle("stale", Boolean(error));
    if (error) setTimeout(() => request === requests && redraw("page"), RETRY_MS);
  };

  // What the server said of the page on the screen.
  const drawn = () => document.querySelector("main")?.dataset ?? {};
  const address = () => new URLSearchParams(location.search);
  const viewOf = (params) => params.get("view") ?? drawn().view;
  const isShared = (name) => drawn().shared?.split(" ").includes(name);
  // The inputs of a view that is not shown wait in the address, as `whatif*on=1`.
  const isParked = (name) => name.includes("*");
  const isOwn = (name) => !["run", "view", "sets"].includes(name) && !isShared(name) && !isParked(name);
  const put = (params, name, value) => (value === null ? params.delete(name) : params.set(name, value));
  function runOf(params) {
    const asked = params.get("run") ?? "";
    return asked === drawn().asked ? drawn().run : asked;
  }

  // Where a link leads, given what the controls have changed since it was written. See Context.url.
  function destination(search) {
    const link = new URLSearchParams(search), next = address();
    const sets = (link.get("sets") ?? "view").split(",").filter(Boolean);
    link.delete("sets");
    if (link.get("run") !== runOf(next)) return link;
    if (!sets.includes("view") && link.get("view") !== viewOf(next)) return link;
    const [from, to] = [`${viewOf(next)}*`, `${link.get("view")}*`];
    if (sets.includes("view")) {
      const target = [...link].filter(([name]) => isOwn(name));
      const resumes = from !== to && !target.length;
      const before = [...next];
      for (const [name] of before) if (isOwn(name) || name.startsWith(from) || name.startsWith(to)) next.delete(name);
      for (const [name, value] of before) {
        if (isOwn(name) && from !== to) next.set(from + name, value);
        if (name.startsWith(to) && resumes) next.set(name.slice(to.length), value);
      }
      for (const [name, value] of target) next.set(name, value);
    }
    for (const name of ["run", ...sets]) put(next, name, link.get(name));
    return next;
  }

  function go(params) {
    if (viewOf(params) !== viewOf(address())) scrollTo(0, 0);
    history.pushState(null, "", `?${params}`);
    redraw("page");
  }

  // A null removes the parameter. `part` is what to draw again, if anything.
  gpuscope.update = (changes, part) => {
    const params = address();
    if ("run" in changes && changes.run !== runOf(params)) {
      for (const name of [...params.keys()]) if (isShared(name) || isParked(name)) params.delete(name);
    }
    for (const [name, value] of Object.entries(changes)) put(params, name, value);
    if (part === "page") return go(params);
    history.replaceState(null, "", `?${params}`);
    if (part) redraw(part);
  };

  addEventListener("popstate", () => redraw("page"));
  document.addEventListener("click", (event) => {
    const link = event.target.closest("a[href^='?']");
    if (!link) return;
    event.preventDefault();
    const params = destination(link.getAttribute("href"));
    if (event.ctrlKey || event.metaKey || event.shiftKey) open(`?${params}`, "_blank", "noopener");
    else go(params);
  });

  const changed = () => dash_clientside.callback_context.triggered.map(({ prop_id, value }) => [
    JSON.parse(prop_id.slice(0, prop_id.lastIndexOf("."))),
    value,
  ]);
  window.dash_clientside = Object.assign(window.dash_clientside ?? {}, {
    gpuscope: {
      query: () => query("page"),
      control() {
        for (const [id, value] of changed()) {
          const text = String(value ?? "");
          // Dash also reports a control when it first appears.
          if (text === id.was && !touched.has(id.serial)) continue;
          touched.add(id.serial);
          const cleared = id.clears.split(" ").filter(Boolean).map((name) => [name, null]);
          gpuscope.update({ ...Object.fromEntries(cleared), [id.param]: text }, id.redraws);
        }
      },
      chart() {
        for (const [, click] of changed()) {
          const target = click?.points[0]?.customdata;
          if (typeof target === "string" && target.startsWith("?")) go(destination(target));
        }
      },
      grid() {
        for (const [id, cell] of changed()) if (cell) gpuscope.update({ [id.grid]: cell.rowId.replace(/^\d+ /, "") }, "detail");
      },
    },
  });

  gpuscope.widget("[data-title]", (element) => (document.title = element.dataset.title));
  gpuscope.widget("[data-poll]", (element) => {
    const part = element.dataset.poll;
    setTimeout(() => element.isConnected && redraw(part, true), part === "page" ? 400 : 0);
  });
})();
