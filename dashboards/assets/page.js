// What the dashboard and the report share: the theme, downloads, and starting each widget as it appears.
"use strict";

window.gpuscope = (() => {
  const root = document.documentElement;
  const widgets = new Map();
  const started = new WeakSet();

  // A report opened from a file, or in a sandboxed frame, may be refused storage.
  function remembered(theme) {
    try {
      if (theme) localStorage.setItem("gpuscope-theme", theme);
      return localStorage.getItem("gpuscope-theme");
    } catch {
      return theme;
    }
  }
  root.dataset.theme = remembered() ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

  function download(button) {
    const { file } = button.dataset, csv = gpuscope.shownRows?.(button) ?? button.dataset.csv;
    const link = document.createElement("a");
    // The byte order mark tells Excel that the file is UTF-8.
    link.href = URL.createObjectURL(new Blob(["\ufeff", csv], { type: "text/csv" }));
    link.download = file;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  }

  document.addEventListener("click", ({ target }) => {
    if (target.closest("[data-csv]")) download(target.closest("[data-csv]"));
    if (target.closest("[data-toggle-theme]")) {
      root.dataset.theme = remembered(root.dataset.theme === "dark" ? "light" : "dark");
      dispatchEvent(new Event("gpuscope-theme"));
    }
  });

  function startWidgets() {
    for (const [selector, start] of widgets) {
      for (const element of document.querySelectorAll(selector)) {
        if (started.has(element)) continue;
        started.add(element);
        start(element);
      }
    }
  }
  new MutationObserver(startWidgets).observe(root, { childList: true, subtree: true });

  function widget(selector, start) {
    widgets.set(selector, start);
    startWidgets();
  }

  // What a click on a row brings up may lie below the fold. A page that opens with it stays at its top.
  let picked = false;
  document.addEventListener("click", ({ target }) => (picked = Boolean(target.closest(".ag-row"))), true);
  widget("[data-reveal]", (element) => picked && element.scrollIntoView({ block: "nearest" }));

  widget("[data-figure]", (element) => Plotly.newPlot(element, JSON.parse(element.dataset.figure)));
  return { widget };
})();
