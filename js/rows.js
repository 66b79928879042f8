// The LoRAs node's editor. All of its state is the text of the `loras` input, which the host saves, copies and undoes.

import { app } from "../../scripts/app.js";
import { KEY_DIRECTIONS, onDrag } from "./controls.js";
import { described } from "./descriptions.js";
import { wiredTo } from "./graph.js";
import { pickLora } from "./picker.js";
import { Row } from "./row.js";
import { button, element, problemView } from "./views.js";

const STACK_NODE = "WeightloomLoraStack";
const MIN_WIDTH = 400;

/** Null if the text cannot be shown as rows. */
function parse(text) {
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
  drawn = null;

  constructor(node, onChange) {
    this.onChange = onChange;
    this.widget = node.widgets.find(({ name }) => name === "loras");
    this.widget.hidden = this.widget.options.hidden = true;
    this.add = button(
      "weightloom-add",
      "Add a LoRA",
      () => pickLora(this.add, null, (name) => this.append(name)),
      "+ Add a LoRA",
    );
    node.setSize([Math.max(node.size[0], MIN_WIDTH), node.size[1]]);
  }

  write(text) {
    app.canvas.emitBeforeChange();
    this.widget.value = text;
    app.canvas.emitAfterChange(); // which makes it a step to undo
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
    const row = new Row(data, { save: () => this.save(), remove, depths });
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

  append(name) {
    this.rows.push(this.makeRow({ name, on: true, strength: 1 }));
    this.list.append(this.rows.at(-1).root);
    this.save();
  }

  /** `text` is nothing when the input is connected to something else. */
  draw(text) {
    this.drawn = text;
    const parsed = text === undefined ? [] : parse(text);
    this.rows = (parsed ?? []).map((data) => this.makeRow(data));
    this.list.replaceChildren(...this.rows.map(({ root }) => root));
    if (text === undefined)
      return this.root.replaceChildren(element("p", "weightloom-label", "The rows come through a link."));
    if (parsed) return this.root.replaceChildren(this.list, this.add);
    const editor = Object.assign(element("textarea", ""), { value: text, rows: 5 });
    editor.addEventListener("change", () => this.write(editor.value));
    this.root.replaceChildren(
      problemView("This text is not a list of LoRAs. Correct it, or delete it to start again."),
      editor,
    );
  }

  update(entries, entry) {
    const isLinked = entry.node.inputs.some(({ name, link }) => name === "loras" && link != null);
    const text = isLinked ? undefined : this.widget.value;
    if (text !== this.drawn) this.draw(text);
    const models = wiredTo(entries, entry);
    for (const row of this.rows) {
      const { name, block_weights, depth, allow_unmatched } = row.data;
      row.update(
        described(STACK_NODE, { lora_name: name, block_weights, depth, allow_unmatched }, models, this.onChange),
      );
    }
  }
}
