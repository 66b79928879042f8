// The LoRAs node's editor. All of its state is the text of the `loras` input, which the host saves, copies and undoes.

import { KEY_DIRECTIONS, onDrag, setWidgets } from "./controls.js";
import { described } from "./descriptions.js";
import { wiredTo } from "./graph.js";
import { pastedRows } from "./pasting.js";
import { pickLora } from "./picker.js";
import { Row, stepsOf } from "./row.js";
import { button, element, problemView } from "./views.js";

const STACK_NODE = "WeightloomLoraStack";
const MIN_WIDTH = 400;

/** Null if the text cannot be shown as rows. */
export function parseRows(text) {
  try {
    const rows = JSON.parse(text.trim() || "[]");
    return rows.every((row) => typeof row.name === "string") ? rows : null;
  } catch {
    return null;
  }
}

export class LoraRows {
  rows = [];
  list = element("div", "weightloom-list");
  root = element("div", "weightloom-rows");
  pasteProblems = element("div", "weightloom-problems");
  drawn = null;

  constructor(node, onChange) {
    this.onChange = onChange;
    this.widget = node.widgets.find(({ name }) => name === "loras");
    this.widget.hidden = this.widget.options.hidden = true;
    this.add = button(
      "weightloom-add",
      "Add a LoRA",
      () => pickLora(this.add, null, (name) => this.append([{ name, on: true, strength: 1 }]), this.paste.bind(this)),
      "+ Add a LoRA",
    );
    node.setSize([Math.max(node.size[0], MIN_WIDTH), node.size[1]]);
  }

  write(text) {
    this.pasteProblems.replaceChildren();
    setWidgets([[this.widget, text]]);
    this.onChange();
  }

  save() {
    this.write((this.drawn = JSON.stringify(this.rows.map(({ data }) => data))));
  }

  makeRow(data) {
    const depths = LiteGraph.registered_node_types[STACK_NODE].nodeData.input.optional.depth[1].options;
    const remove = () => {
      this.rows.splice(this.rows.indexOf(row), 1);
      row.root.remove();
      this.save();
    };
    const row = new Row(data, { save: () => this.save(), remove, depths, onFold: this.onChange });
    onDrag(row.grip, () => ({
      move: ({ clientY }) => {
        const isAbove = ({ top, bottom }) => (top + bottom) / 2 < clientY;
        this.move(
          row,
          this.rows.filter((other) => other !== row && isAbove(other.root.getBoundingClientRect())).length,
        );
      },
      end: () => this.save(),
    }));
    row.grip.addEventListener("keydown", (event) => {
      if (!KEY_DIRECTIONS[event.key]) return;
      event.stopPropagation();
      this.move(row, Math.max(0, this.rows.indexOf(row) - KEY_DIRECTIONS[event.key]));
      this.save();
      row.grip.focus();
    });
    return row;
  }

  move(row, position) {
    if (this.rows.indexOf(row) === position) return;
    this.rows.splice(this.rows.indexOf(row), 1);
    this.list.insertBefore(row.root, this.rows[position]?.root ?? null);
    this.rows.splice(position, 0, row);
  }

  append(added) {
    const rows = added.map((data) => this.makeRow(data));
    this.rows.push(...rows);
    this.list.append(...rows.map(({ root }) => root));
    this.save();
  }

  /** Returns whether the clipboard held LoRAs. */
  paste(event) {
    const pasted = this.add.isConnected && pastedRows(event.clipboardData);
    if (!pasted) return false;
    event.preventDefault();
    event.stopImmediatePropagation();
    const show = (problems) => this.pasteProblems.replaceChildren(...problems.map(problemView));
    pasted
      .then(({ rows, problems }) => (this.append(rows), show(problems)))
      .catch(() => show(["ComfyUI does not answer. Start it, and try again."]));
    return true;
  }

  /** `text` is nothing when the input is connected to something else. */
  draw(text) {
    this.drawn = text;
    const parsed = text === undefined ? [] : parseRows(text);
    this.rows = (parsed ?? []).map((data) => this.makeRow(data));
    this.list.replaceChildren(...this.rows.map(({ root }) => root));
    if (text === undefined)
      return this.root.replaceChildren(element("p", "weightloom-label", "The rows come through a link."));
    if (parsed) return this.root.replaceChildren(this.list, this.pasteProblems, this.add);
    const editor = Object.assign(element("textarea", ""), { value: text, rows: 5 });
    editor.addEventListener("change", () => this.write(editor.value));
    this.root.replaceChildren(
      problemView("This text is not a list of LoRAs. Correct it, or delete it to start again."),
      editor,
    );
  }

  update(entries, entry, memory) {
    const isLinked = entry.widgets.loras !== this.widget;
    const text = isLinked ? undefined : this.widget.value;
    if (text !== this.drawn) {
      this.draw(text);
      for (const row of this.rows) row.unfold(memory.openRows?.includes(row.data.name) ?? false);
    }
    memory.openRows = this.rows.filter(({ more }) => !more.hidden).map(({ data }) => data.name);
    const rowsOn = [];
    const models = wiredTo(entries, entry);
    for (const row of this.rows) {
      const { name, block_weights, depth, allow_unmatched } = row.data;
      const inputs = { lora_name: name, block_weights, depth, allow_unmatched };
      const { on = true, strength = 1, strength_clip = strength } = row.data;
      const isOn = on && Boolean(Number(strength) || Number(strength_clip));
      const [start, end] = stepsOf(row.data);
      const overlaps = (other) => other.name === name && stepsOf(other)[0] < end && start < stepsOf(other)[1];
      row.update(described(STACK_NODE, inputs, models, this.onChange), isOn && rowsOn.some(overlaps));
      if (isOn) rowsOn.push(row.data);
    }
  }

  /** What the rows say already, which a run's report need not repeat. */
  messages() {
    return [...this.list.querySelectorAll(".weightloom-problems p")].map(({ textContent }) => textContent);
  }
}
