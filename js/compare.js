// The Compare node: what to vary, and the grid of its last run.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { MAX_CELLS, parseAxis, valueIn, withValue } from "./axes.js";
import { AxisEditor } from "./axis.js";
import { setWidgets } from "./controls.js";
import { flatten, upstreamOf } from "./graph.js";
import { settingsOf } from "./settings.js";
import { button, element, problemView } from "./views.js";

const MIN_WIDTH = 520;

export class CompareEditor {
  count = element("div", "");

  constructor(node, onChange) {
    const editor = (name, label) => {
      const widget = node.widgets.find((one) => one.name === name);
      return new AxisEditor(widget, label, onChange);
    };
    this.axes = [editor("x", "Across"), editor("y", "Down")];
    this.root = element("div", "weightloom-rows", ...this.axes.map(({ root }) => root), this.count);
    node.setSize([Math.max(node.size[0], MIN_WIDTH), node.size[1]]);
  }

  update(entries, entry) {
    const upstream = upstreamOf(entries, entry).slice(1);
    const settings = settingsOf(entries, entry, upstream);
    for (const axis of this.axes) axis.update(entry, upstream, settings);
    const cells = this.axes.reduce((count, { widget }) => count * (parseAxis(widget.value)?.values.length ?? 1), 1);
    const problem = cells > MAX_CELLS ? `${cells} cells are over the limit of ${MAX_CELLS}. Use fewer values.` : "";
    if (problem !== this.count.textContent) this.count.replaceChildren(problem && problemView(problem));
  }
}

/** Which cell the workflow is set to, or -1. */
export function chosenCell(entries, { axes, cells }) {
  const now = axes.map((axis) => valueIn(entries.get(axis.node)?.values ?? {}, axis));
  return cells.findIndex(({ values }) => values.every((value, index) => value === now[index]));
}

/** Set the workflow to a cell's values, and to the seeds that it was drawn with. */
function choose({ axes, seeds }, cell) {
  const entries = flatten(app.rootGraph);
  const changes = new Map();
  for (const target of [...seeds, ...axes.map((axis, index) => ({ ...axis, value: cell.values[index] }))]) {
    const widget = entries.get(target.node)?.widgets[target.input];
    if (!widget) continue;
    const values = { [target.input]: changes.get(widget) ?? widget.value }; // both axes may be in one list of rows
    changes.set(widget, withValue(values, target, target.value)[target.input]);
  }
  setWidgets(changes);
}

const addressOf = (file) => api.apiURL(`/view?${new URLSearchParams(file)}`);

export function gridView(comparison, chosen, onChange) {
  const cells = comparison.cells.map((cell, index) => {
    const lines = (className, texts = []) => texts.map((text) => element("span", className, text));
    const picture = cell.picture
      ? Object.assign(new Image(), { src: addressOf(cell.picture), alt: "", draggable: false })
      : element("span", "weightloom-waiting");
    const view = button(
      "weightloom-cell",
      `Use ${cell.labels.join(", ")}`,
      () => (choose(comparison, cell), onChange()),
      ...lines("weightloom-name", cell.labels),
      picture,
      ...lines("weightloom-facts", cell.captions),
    );
    view.ariaPressed = String(index === chosen);
    return view;
  });
  const grid = element("div", "weightloom-grid", ...cells);
  grid.style.gridTemplateColumns = `repeat(${comparison.columns}, minmax(0, 1fr))`;
  if (!comparison.grid) return [grid];
  const link = element("a", "", "Open the grid at full size");
  Object.assign(link, { href: addressOf(comparison.grid), target: "_blank" });
  return [grid, element("p", "weightloom-label", "Click a picture to use its settings. ", link)];
}
