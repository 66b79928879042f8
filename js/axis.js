// The editor of one of Compare's axes. All of its state is the text of the `x` or `y` input.

import { app } from "../../scripts/app.js";
import { parseAxis, valueIn } from "./axes.js";
import { fill, setWidgets, textInput, watchTyping } from "./controls.js";
import { whyIdle } from "./idle.js";
import { numbersAsText, readNumbers } from "./numbers.js";
import { pickFrom, rowNames, shortName } from "./picker.js";
import { parseRows } from "./rows.js";
import { NOT_IN_TEXT, locate, markSubject } from "./subjects.js";
import { button, element, problemView, warningView } from "./views.js";
import { placesOf } from "./words.js";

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
    // These are made once, so that a redraw takes neither the focus nor what is being typed.
    this.numbers = textInput("Values", "", "such as 0 to 1 in 5 steps", (typed) => this.setNumbers(typed));
    this.words = textInput("Words to replace", "", "words to replace", (typed) => this.setWords(typed.trim()));
    this.lines = linesInput((values) => this.set({ values }));
    this.add = button("weightloom-chip", "Add a value", () => this.pick(), "+ Add");
  }

  /** `fields` is the values, and anything else that the axis has besides its target. */
  write(setting, fields) {
    this.problem.replaceChildren();
    this.drawn = null; // so that what was typed is shown as it was understood
    app.canvas.emitBeforeChange(); // the marks go into the same step to undo
    const marks = setting && markSubject(setting.place, setting.entry);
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
      ["input", "row", "field", "each"].every((key) => place[key] === (axis[key] ?? undefined));
    this.axis = axis;
    this.settings = settings.filter((one) => isChosen(one) || !whyIdle(one, upstream, other));
    const index = this.settings.findIndex(isChosen);
    this.setting = this.settings[index];
    const problem = lost ?? (axis && !this.setting ? "That node no longer has this setting. Choose again." : "");

    const listed = JSON.stringify([index, problem, this.settings.map(({ group, label }) => [group, label])]);
    if (listed !== this.listed) this.list(index, problem);
    this.listed = listed;
    const idle = this.setting && whyIdle(this.setting, upstream, other);
    const isFound = !axis?.find || placesOf(String(valueIn(entry.values, axis)), axis).length > 0;
    const names = axis?.each ? rowNames(parseRows(entry.values[axis.input])) : [];
    const drawn = JSON.stringify([axis, problem, idle, isFound, names]);
    if (drawn === this.drawn) return;
    this.drawn = drawn;
    const remarks = [problem, axis?.problem, !isFound && NOT_IN_TEXT].filter(Boolean);
    const warnings = idle ? [warningView(`This will not change the picture. ${idle}`)] : [];
    this.show([...(this.setting ? this.valuesView(axis, names) : []), ...remarks.map(problemView), ...warnings]);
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

  /** Make these the children of `values`, without moving any that is there already. */
  show(views) {
    for (const child of [...this.values.children]) if (!views.includes(child)) child.remove();
    views.forEach((view, index) => {
      if (this.values.children[index] !== view) this.values.insertBefore(view, this.values.children[index] ?? null);
    });
  }

  set(fields) {
    const { find, origin, places, length, values } = this.axis;
    this.axis = { find, origin, places, length, values, ...fields }; // a second change may come before the next update
    this.write(this.setting, this.axis);
  }

  setWords(find) {
    const values = this.axis.values.length ? this.axis.values : [find];
    this.set({ find, values, origin: undefined, places: undefined, length: undefined });
  }

  /** Text that cannot be read is kept with its problem and no values, so that a run is refused. */
  setNumbers(typed) {
    try {
      this.set({ values: readNumbers(typed, this.setting.whole) });
    } catch (error) {
      this.set({ values: [], typed, problem: error.message });
    }
  }

  async pick() {
    const others = (await this.setting.options()).filter((option) => !this.axis.values.includes(option));
    const names = others.map((option) => (typeof option === "boolean" ? shown(option) : String(option)));
    const words = { search: "Search", noMatch: "Nothing has those words.", empty: "They are all chosen." };
    const onPick = (name) => this.set({ values: [...this.axis.values, others[names.indexOf(name)]] });
    pickFrom(this.add, () => names, words, null, onPick);
  }

  chips(values, textOf) {
    return values.map((value) => {
      const remove = () => this.set({ values: values.filter((other) => other !== value) });
      return button("weightloom-chip", `Leave out ${textOf(value)}`, remove, `${textOf(value)} ×`);
    });
  }

  /** `names` are those of the rows that it turns on and off. */
  valuesView({ values, find, typed }, names) {
    const { kind, whole } = this.setting;
    if (kind === "rows") return this.chips(values, (value) => names[value] ?? `${value} of them`);
    if (kind === "choice") return [...this.chips(values, shown), this.add];
    if (kind === "number") {
      const text = typed ?? numbersAsText(values, whole);
      fill(this.numbers, text);
      const isRange = values.length > 0 && text !== values.join(", ");
      return isRange ? [this.numbers, element("p", "weightloom-understood", values.join(", "))] : [this.numbers];
    }
    const lines = values.map((value) => String(value).replace(/\s*\n\s*/g, " ") || EMPTY);
    fill(this.lines, lines.join("\n"));
    this.lines.rows = Math.min(12, lines.length + 1);
    if (find == null) return [this.lines];
    fill(this.words, find);
    return [this.words, this.lines];
  }
}

function linesInput(onChange) {
  const editor = Object.assign(element("textarea", ""), { spellcheck: false, wrap: "off" });
  editor.ariaLabel = editor.title = `Values, one to a line. ${EMPTY} is an empty text.`;
  editor.addEventListener("change", () => {
    const typed = editor.value.split("\n").map((line) => line.trim());
    onChange(typed.filter(Boolean).map((line) => (line === EMPTY ? "" : line)));
  });
  watchTyping(editor);
  return editor;
}
