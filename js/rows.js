// The LoRAs node's editor. All of its state is the text of the `loras` input, which the host saves, copies and undoes.

import { KEY_DIRECTIONS, onDrag, setWidgets } from "./controls.js";
import { described } from "./descriptions.js";
import { allowUnmatched, takersOf, wiredTo } from "./graph.js";
import { pastedRows } from "./pasting.js";
import { pickLora } from "./picker.js";
import { overlap, rangeOf, whyRefused } from "./range.js";
import { Row } from "./row.js";
import { button, element, problemView, warningView } from "./views.js";

const STACK_NODE = "WeightloomLoraStack";
const MIN_WIDTH = 400;
const NO_ANSWER = "ComfyUI does not answer. Start it, and try again.";

function noticeView({ problem, warning, note, page }) {
  if (problem) return problemView(problem);
  const link = page && Object.assign(element("a", "", page), { href: page, target: "_blank", rel: "noreferrer" });
  if (link) return warningView(element("span", "", warning, link));
  return warning ? warningView(warning) : element("p", "weightloom-summary", note);
}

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
  notices = element("div", "weightloom-notices");
  memory = {};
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
    const add = ({ rows, notices }) => {
      const named = notices.map(({ swaps, ...notice }) => ({ ...notice, swaps: structuredClone(rows[swaps]) }));
      this.showNotices([...(this.memory.notices ?? []), ...named]);
      if (rows.length) this.append(rows);
    };
    pasted.then(add).catch(() => add({ rows: [], notices: [{ problem: NO_ANSWER }] }));
    return true;
  }

  /** What pasting had to say. Each stays until it is closed. */
  showNotices(notices) {
    this.memory.notices = this.shownNotices = notices;
    const views = notices.map((notice) => {
      const close = () => this.showNotices(notices.filter((other) => other !== notice));
      const view = noticeView(notice);
      const swap = () => {
        this.swap(notice.swaps);
        close();
      };
      if (notice.swaps) view.append(button("weightloom-chip", "Swap the two strengths", swap, "Swap"));
      view.append(button("weightloom-chip", "Close", close, "×"));
      return view;
    });
    this.notices.replaceChildren(...views);
  }

  swap({ name, strength, strength_clip }) {
    const hasThem = ({ data }) => data.strength === strength && data.strength_clip === strength_clip;
    const candidates = this.rows.filter(hasThem);
    const row = candidates.findLast(({ data }) => data.name === name) ?? candidates.at(-1); // its file may have changed
    if (!row) return;
    Object.assign(row.data, { strength: strength_clip, strength_clip: strength });
    this.write(JSON.stringify(this.rows.map(({ data }) => data)));
  }

  /** `text` is nothing when the input is connected to something else. */
  draw(text) {
    this.drawn = text;
    const parsed = text === undefined ? [] : parseRows(text);
    this.rows = (parsed ?? []).map((data) => this.makeRow(data));
    this.list.replaceChildren(...this.rows.map(({ root }) => root));
    if (text === undefined)
      return this.root.replaceChildren(element("p", "weightloom-label", "The rows come through a link."));
    if (parsed) return this.root.replaceChildren(this.list, this.notices, this.add);
    const editor = Object.assign(element("textarea", ""), { value: text, rows: 5 });
    editor.addEventListener("change", () => this.write(editor.value));
    this.root.replaceChildren(
      problemView("This text is not a list of LoRAs. Correct it, or delete it to start again."),
      editor,
    );
  }

  update(entries, entry, memory, records) {
    this.memory = memory;
    if ((memory.notices ??= []) !== this.shownNotices) this.showNotices(memory.notices);
    this.widget = entry.widgets.loras; // which is a subgraph node's if the input has been promoted
    const text = this.widget?.value;
    if (text !== this.drawn) {
      this.draw(text);
      for (const row of this.rows) row.unfold(memory.openRows?.includes(row.data.name) ?? false);
    }
    memory.openRows = this.rows.filter(({ more }) => !more.hidden).map(({ data }) => data.name);
    const rowsOn = [];
    const models = wiredTo(entries, entry);
    const takers = takersOf(entries, entry);
    for (const row of this.rows) {
      const { name, block_weights, depth } = row.data;
      const allow_unmatched = allowUnmatched(takers) || row.data.allow_unmatched;
      const inputs = { lora_name: name, block_weights, depth, allow_unmatched };
      const { on = true, strength = 1, strength_clip = strength } = row.data;
      const isOn = on && Boolean(Number(strength) || Number(strength_clip));
      const overlaps = (other) => other.name === name && overlap(rangeOf(other), rangeOf(row.data));
      const remarks = { isRepeat: isOn && rowsOn.some(overlaps), refusal: isOn && whyRefused(rangeOf(row.data), takers), records };
      row.update(described(STACK_NODE, inputs, models, this.onChange), remarks);
      if (isOn) rowsOn.push(row.data);
    }
  }

  /** Whether a row shows this record of a sampler's. A tag has no row. */
  shows(record) {
    return this.rows.some((row) => row.owns(record));
  }

  /** What the rows say already, which a run's report need not repeat. */
  messages() {
    return [...this.list.querySelectorAll(".weightloom-problems p")].map(({ textContent }) => textContent);
  }
}
