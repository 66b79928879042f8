// The editor of one of Compare's axes. All of its state is the text of the `x` or `y` input.

import { findNode, numbersAsText, parseAxis, readNumbers } from "./axes.js";
import { commitOnShortcut, setWidgets, textInput } from "./controls.js";
import { pickFrom, shortName } from "./picker.js";
import { button, element, problemView } from "./views.js";

const EMPTY = '""';
const isFile = (value) => /\.[a-z]{2,11}$/i.test(value);
const shown = (value) =>
  typeof value === "boolean" ? ["off", "on"][Number(value)] : isFile(value) ? shortName(value) : String(value);

export class AxisEditor {
  select = element("select", "");
  values = element("div", "weightloom-values");
  problem = element("div", "");
  listed;
  drawn;

  constructor(widget, label, onChange) {
    Object.assign(this, { widget, onChange });
    widget.hidden = widget.options.hidden = true;
    this.select.ariaLabel = label;
    this.select.addEventListener("change", () => this.choose(this.settings[this.select.value]));
    const head = element("label", "weightloom-axis-head", element("span", "", label), this.select);
    this.root = element("div", "weightloom-axis", head, this.values, this.problem);
  }

  write(target, values) {
    this.problem.replaceChildren();
    setWidgets([[this.widget, target ? JSON.stringify({ ...target, values }) : ""]]);
    this.onChange();
  }

  async choose(setting) {
    this.listed = null; // a preset gives way in the list to the setting that it fills in
    await this.attempt(async () => this.write(setting?.target, await setting?.suggest()));
  }

  async attempt(action) {
    try {
      await action();
    } catch (error) {
      this.problem.replaceChildren(problemView(error.message));
    }
  }

  update(compare, upstream, settings) {
    this.settings = settings;
    this.root.hidden = compare.widgets[this.widget.name] !== this.widget; // it comes through a link
    const axis = parseAxis(this.widget.value);
    const entry = axis && findNode(axis, compare, upstream);
    const isChosen = ({ entry: own, place, isPreset }) =>
      own === entry && !isPreset && ["input", "row", "field"].every((key) => place[key] === (axis[key] ?? undefined));
    const index = entry ? settings.findIndex(isChosen) : -1;
    const isLost = axis !== undefined && index < 0;

    const listed = JSON.stringify([index, isLost, settings.map(({ group, label }) => [group, label])]);
    if (listed !== this.listed) this.list(index, isLost);
    this.listed = listed;
    const drawn = JSON.stringify([this.widget.value, settings[index]?.target, isLost]);
    if (drawn !== this.drawn) this.values.replaceChildren(...this.valuesView(settings[index], axis, isLost));
    this.drawn = drawn;
  }

  list(chosen, isLost) {
    const groups = new Map();
    this.settings.forEach(({ group, label }, index) => {
      if (!groups.has(group)) groups.set(group, Object.assign(element("optgroup", ""), { label: group }));
      groups.get(group).append(new Option(label, index, false, index === chosen));
    });
    const lost = isLost ? [Object.assign(new Option("choose again", "lost", false, true), { disabled: true })] : [];
    this.select.replaceChildren(new Option("nothing", ""), ...lost, ...groups.values());
  }

  valuesView(setting, axis, isLost) {
    if (isLost) return [problemView("What this varied no longer leads to the picture. Choose again.")];
    if (!setting) return [];
    const set = (values) => this.write(setting.target, values);
    if (setting.kind === "number") {
      const read = (text) => this.attempt(() => set(readNumbers(text, setting)));
      return [textInput("Values", numbersAsText(axis.values), "such as 0 to 1 in 5 steps", read)];
    }
    return setting.kind === "choice" ? choicesView(setting, axis.values, set) : [linesView(axis.values, set)];
  }
}

function choicesView(setting, values, set) {
  const chips = values.map((value) => {
    const remove = () => set(values.filter((other) => other !== value));
    return button("weightloom-chip", `Leave out ${shown(value)}`, remove, `${shown(value)} ×`);
  });
  async function pick() {
    const others = (await setting.options()).filter((option) => !values.includes(option));
    const names = others.map((option) => (typeof option === "boolean" ? shown(option) : String(option)));
    const words = { search: "Search", noMatch: "Nothing has those words.", empty: "They are all chosen." };
    pickFrom(add, () => names, words, null, (name) => set([...values, others[names.indexOf(name)]]));
  }
  const add = button("weightloom-chip", "Add a value", pick, "+ Add");
  return [...chips, add];
}

function linesView(values, set) {
  const lines = values.map((value) => String(value).replace(/\s*\n\s*/g, " ") || EMPTY);
  const editor = Object.assign(element("textarea", ""), { value: lines.join("\n"), spellcheck: false, wrap: "off" });
  editor.rows = Math.min(12, lines.length + 1);
  editor.ariaLabel = editor.title = `Values, one to a line. ${EMPTY} is an empty text.`;
  editor.addEventListener("change", () => {
    const typed = editor.value.split("\n").map((line) => line.trim());
    set(typed.filter(Boolean).map((line) => (line === EMPTY ? "" : line)));
  });
  commitOnShortcut(editor);
  return editor;
}
