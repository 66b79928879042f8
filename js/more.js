// The fold that a node's rarer widgets are behind. The host has one too, but in only one of its two renderers.

import { button } from "./views.js";

const SAID_BY_THE_SAVE_BUTTON = "save_when";
const ONLY_WHEN_ON = "convrot"; // the precision int8_convrot does the same

export class More {
  root = button("weightloom-more-widgets", "More settings", () => this.toggle());
  memory = {};

  constructor(node, onResize) {
    Object.assign(this, { node, onResize });
    this.widgets = (node.widgets ?? []).filter((widget) => widget.options?.advanced);
    this.defaults = new Map(this.widgets.map((widget) => [widget, widget.value]));
    for (const widget of this.widgets) widget.advanced = widget.options.advanced = false;
    this.root.hidden = !this.widgets.length;
    this.draw();
  }

  isLinked(widget) {
    return this.node.inputs?.some(({ name }, slot) => name === widget.name && this.node.isInputConnected(slot));
  }

  isChanged(widget) {
    return widget.value !== this.defaults.get(widget) || this.isLinked(widget);
  }

  toggle() {
    this.memory.isOpen = !this.memory.isOpen;
    this.draw();
  }

  /** `memory` outlives the node, which the host makes anew on every undo. */
  update(memory) {
    this.memory = memory;
    const changed = this.widgets.filter((widget) => widget.name !== SAID_BY_THE_SAVE_BUTTON && this.isChanged(widget));
    if (changed.some(({ name }) => !memory.changed?.includes(name))) memory.isOpen = true;
    memory.changed = changed.map(({ name }) => name);
    this.draw();
  }

  draw() {
    const { isOpen = false, changed = [] } = this.memory;
    const label = isOpen ? "less" : changed.length ? `more (changed: ${changed.join(", ")})` : "more";
    if (this.root.textContent !== label) this.root.textContent = label;
    this.root.ariaExpanded = String(isOpen);
    let hasChanged = false;
    for (const widget of this.widgets) {
      const isWanted = isOpen && (widget.name !== ONLY_WHEN_ON || this.isChanged(widget));
      const hidden = !isWanted && !this.isLinked(widget);
      hasChanged ||= hidden !== Boolean(widget.hidden);
      widget.hidden = widget.options.hidden = hidden; // one for each renderer
    }
    if (!hasChanged) return;
    this.node.widgets.push(this.node.widgets.pop()); // the Vue renderer looks again only when the list changes
    this.onResize();
  }
}
