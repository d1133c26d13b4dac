// What Dash's grid and sliders lack.
"use strict";

window.dashAgGridFunctions = {
  tenths: (value) => value?.toLocaleString("en", { minimumFractionDigits: 1, maximumFractionDigits: 1 }) ?? "\u2013",

  // Writes what grids.py reads.
  remember({ api, context: { pick } }) {
    const filters = Object.entries(api.getFilterModel()).map(([column, { type, filter }]) => [column, [type, filter]]);
    const sorted = api.getColumnState().filter(({ sort }) => sort).sort((a, b) => a.sortIndex - b.sortIndex);
    gpuscope.update({
      [`${pick}_filter`]: filters.length ? JSON.stringify(Object.fromEntries(filters)) : null,
      [`${pick}_sort`]: sorted.map(({ colId, sort }) => (sort === "desc" ? "-" : "") + colId).join() || null,
    });
  },
};

// The server wrote every row safely, one to a line. The grid says which of them to take.
gpuscope.shownRows = (button) => {
  const grid = button.closest(".sheet")?.dataset.grid;
  if (!grid) return button.dataset.csv;
  const [head, ...lines] = button.dataset.csv.split("\r\n"), shown = [head];
  dash_ag_grid.getApi(JSON.parse(grid)).forEachNodeAfterFilterAndSort(({ id }) => shown.push(lines[parseInt(id)]));
  return `${shown.join("\r\n")}\r\n`;
};

// A slider takes its box's value only when the box loses the focus.
document.addEventListener("keydown", ({ key, target }) => {
  if (key !== "Enter" || !target.matches(".dash-range-slider-input")) return;
  target.blur();
  target.focus();
});

// A slider would take the pixel under the pointer, and not the label's value.
document.addEventListener("pointerdown", (event) => {
  const mark = event.target.closest(".dash-slider-mark");
  if (!mark) return;
  event.stopPropagation();
  document.activeElement.blur(); // or the box would hand in its old value afterwards
  const value = JSON.parse(mark.closest("[data-marks]").dataset.marks)[mark.textContent];
  dash_clientside.set_props(JSON.parse(mark.closest(".dash-slider-container").id), { value });
}, true);
