// The editor of one of Compare's axes. All of its state is the text of the `x` or `y` input.

import { app } from "../../scripts/app.js";
import { parseAxis, valueIn } from "./axes.js";
import { commitOnShortcut, setWidgets, textInput } from "./controls.js";
import { whyIdle } from "./idle.js";
import { numbersAsText, readNumbers } from "./numbers.js";
import { pickFrom, shortName } from "./picker.js";
import { locate, markSubject } from "./subjects.js";
import { button, element, problemView, warningView } from "./views.js";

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

  /** `fields` is the values, and anything else that the axis has besides its target. */
  write(setting, fields) {
    this.problem.replaceChildren();
    this.drawn = null; // so that what was typed is shown as it was understood
    app.canvas.emitBeforeChange(); // the marks go into the same step to undo
    const marks = setting && markSubject(setting.place, setting.entry, this.upstream);
    setWidgets([[this.widget, setting ? JSON.stringify({ ...setting.target, ...fields, marks }) : ""]]);
    app.canvas.emitAfterChange();
    this.onChange();
  }

  async choose(setting) {
    this.listed = null; // a preset gives way in the list to the setting that it fills in
    try {
      this.write(setting, { values: await setting?.suggest() });
    } catch (error) {
      this.problem.replaceChildren(problemView(error.message));
    }
  }

  /** Returns {entry, axis}, {lost} or nothing. */
  located(compare, upstream) {
    const axis = parseAxis(this.widget.value);
    if (axis === null) return { lost: "This is no axis. Choose again." };
    return axis && locate(axis, compare, upstream);
  }

  /** `other` is the other axis, as `located` gives it. */
  update(compare, upstream, settings, other) {
    this.root.hidden = compare.widgets[this.widget.name] !== this.widget; // it comes through a link
    const { entry, axis, lost } = this.located(compare, upstream) ?? {};
    const isChosen = ({ entry: own, place, isPreset }) =>
      own === entry &&
      !isPreset &&
      "find" in place === (axis.find != null) &&
      ["input", "row", "field"].every((key) => place[key] === (axis[key] ?? undefined));
    this.upstream = upstream;
    this.settings = settings.filter((one) => isChosen(one) || !whyIdle(one, upstream, other));
    const index = this.settings.findIndex(isChosen);
    this.setting = this.settings[index];
    const problem = lost ?? (axis && !this.setting ? "That node no longer has this setting. Choose again." : "");

    const listed = JSON.stringify([index, problem, this.settings.map(({ group, label }) => [group, label])]);
    if (listed !== this.listed) this.list(index, problem);
    this.listed = listed;
    const idle = this.setting && whyIdle(this.setting, upstream, other);
    const isFound = !axis?.find || String(valueIn(entry.values, axis)).includes(axis.find);
    const drawn = JSON.stringify([axis, problem, idle, isFound]);
    if (drawn === this.drawn) return;
    this.drawn = drawn;
    const remarks = [problem, axis?.problem, !isFound && "Those words are not in the text."].filter(Boolean);
    const warnings = idle ? [warningView(`This will not change the picture. ${idle}`)] : [];
    this.values.replaceChildren(...(this.setting ? this.valuesView(axis) : []), ...remarks.map(problemView), ...warnings);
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

  valuesView(axis) {
    const set = (fields) => this.write(this.setting, { find: axis.find, values: axis.values, ...fields });
    const setValues = (values) => set({ values });
    if (this.setting.kind === "number") return numbersView(axis, this.setting.whole, set);
    if (this.setting.kind === "choice") return choicesView(this.setting, axis.values, setValues);
    if (axis.find == null) return [linesView(axis.values, setValues)];
    const setWords = (find) => set({ find, values: axis.values.length ? axis.values : [find] });
    const words = textInput("Words to replace", axis.find, "words to replace", setWords);
    return [words, linesView(axis.values, setValues)];
  }
}

/** Text that cannot be read is kept with its problem and no values, so that a run is refused. */
function numbersView(axis, whole, set) {
  function read(typed) {
    try {
      set({ values: readNumbers(typed, whole) });
    } catch (error) {
      set({ values: [], typed, problem: error.message });
    }
  }
  const text = axis.typed ?? numbersAsText(axis.values, whole);
  const input = textInput("Values", text, "such as 0 to 1 in 5 steps", read);
  const isRange = axis.values.length > 0 && text !== axis.values.join(", ");
  return isRange ? [input, element("p", "weightloom-understood", axis.values.join(", "))] : [input];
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
