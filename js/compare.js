// The Compare node: what to vary, and the grid of its last run.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { parseAxis } from "./axes.js";
import { AxisEditor } from "./axis.js";
import { flatten, upstreamOf } from "./graph.js";
import { MAX_CELLS } from "./numbers.js";
import { settingsOf } from "./settings.js";
import { forServer } from "./subjects.js";
import { button, element, problemView } from "./views.js";

const MIN_WIDTH = 520;

export class CompareEditor {
  count = element("div", "");

  constructor(node, onChange) {
    const editor = (name, label) => {
      const widget = node.widgets.find((one) => one.name === name);
      widget.serializeValue = () => {
        const entries = flatten(app.rootGraph);
        const compare = [...entries.values()].find((entry) => entry.node === node);
        return compare ? forServer(name, widget.value, entries, compare) : widget.value;
      };
      return new AxisEditor(widget, label, onChange);
    };
    this.axes = [editor("x", "Across"), editor("y", "Down")];
    this.root = element("div", "weightloom-rows", ...this.axes.map(({ root }) => root), this.count);
    node.setSize([Math.max(node.size[0], MIN_WIDTH), node.size[1]]);
  }

  update(entries, entry) {
    const upstream = upstreamOf(entries, entry).slice(1);
    const settings = settingsOf(entries, entry, upstream);
    const [across, down] = this.axes;
    across.update(entry, upstream, settings, down.located(entry, upstream));
    down.update(entry, upstream, settings, across.located(entry, upstream));
    const cells = this.axes.reduce((count, { widget }) => count * (parseAxis(widget.value)?.values.length ?? 1), 1);
    const problem = cells > MAX_CELLS ? `${cells} cells are over the limit of ${MAX_CELLS}. Use fewer values.` : "";
    if (problem !== this.count.textContent) this.count.replaceChildren(problem && problemView(problem));
  }
}

export const addressOf = (file) => api.apiURL(`/view?${new URLSearchParams(file)}`);

/** `failed` is the index of a cell that failed, if one did. */
export function gridView(comparison, { chosen, failed }, onChoose) {
  const cells = comparison.cells.map((cell, index) => {
    const lines = (className, texts = []) => texts.map((text) => element("span", className, text));
    const picture = cell.picture
      ? Object.assign(new Image(), { src: addressOf(cell.picture), alt: "", draggable: false })
      : element("span", "weightloom-waiting");
    const view = button(
      "weightloom-cell",
      `Use ${cell.labels.join(", ")}`,
      () => onChoose(cell),
      element("span", "", ...lines("weightloom-name", cell.labels)),
      picture,
      element("span", "", ...lines("weightloom-facts", cell.captions)),
    );
    view.ariaPressed = String(index === chosen && Boolean(cell.picture));
    view.disabled = !cell.picture;
    view.classList.toggle("weightloom-failed", index === failed);
    return view;
  });
  const grid = element("div", "weightloom-grid", ...cells);
  grid.style.gridTemplateColumns = `repeat(${comparison.columns}, minmax(0, 1fr))`;
  if (!comparison.grid) return [grid];
  const link = element("a", "", "Open the grid at full size");
  Object.assign(link, { href: addressOf(comparison.grid), target: "_blank" });
  return [grid, element("p", "weightloom-label", "Click a picture to use its settings. ", link)];
}
