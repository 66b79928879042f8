// What a click on one of Compare's cells sets.

import { parseAxis, valueIn, withValue } from "./axes.js";
import { setWidgets } from "./controls.js";
import { upstreamOf } from "./graph.js";
import { followed } from "./identity.js";
import { rollingInputs } from "./seeds.js";
import { locatedAxes } from "./subjects.js";
import { placesOf, replaceWords } from "./words.js";

const GONE = "What this picture varied is no longer in the workflow. Run it again.";
const OTHER_FILE = "This picture was drawn with another LoRA in that row. Run it again.";

// A `run` is {entries, compare, comparison} and `then`: the {entries, compare} that were queued.

const typedWords = (axis) => axis.origin ?? axis.find;

/** An axis that replaces words, as earlier clicks have left it. Nothing if the node has since been given another. */
function presentAxis({ compare }, { name, axis }) {
  const present = parseAxis(compare.values[name]);
  const isOfThatText = present && present.marks?.node === axis.marks?.node && present.input === axis.input;
  return isOfThatText && typedWords(present) === typedWords(axis) ? present : undefined;
}

/** The axes that a grid was drawn with, where they are now. One that came through a link is known only from the report. */
function axesOf(run) {
  const { entries, compare, comparison, then } = run;
  const queued = locatedAxes(then.entries, then.compare);
  if (queued.length !== comparison.axes.length) {
    return comparison.axes.map((axis, index) => {
      const entry = followed(entries, then.entries.get(axis.node));
      const values = [...new Set(comparison.cells.map((cell) => cell.values[index]))];
      return entry ? { entry, axis: { ...axis, values }, queued: values } : { lost: GONE };
    });
  }
  const fileOf = ({ entry, axis }) => valueIn(entry.values, { ...axis, field: axis.row == null ? "lora" : "name" });
  const variesFile = ({ entry, axis }) =>
    queued.some((one) => one.entry === entry && one.axis.row === axis.row && ["name", "lora"].includes(one.axis.field));
  return locatedAxes(entries, compare, then.compare.values).map((one, index) => {
    const earlier = queued[index];
    if (one.lost || earlier.lost) return { lost: GONE };
    if (one.axis.field && !variesFile(earlier) && fileOf(one) !== fileOf(earlier)) return { lost: OTHER_FILE };
    if (one.axis.find == null) return { ...one, queued: earlier.axis.values };
    const present = presentAxis(run, one);
    const axis = present ?? one.axis;
    return placesOf(String(one.entry.values[axis.input]), axis).length ? { ...one, axis, present } : { lost: GONE };
  });
}

/** The value that a cell gives each widget that its axes vary, and each axis that must follow its words. */
function changesFor(compare, axes, cell) {
  const changes = new Map();
  const widgetOf = ({ entry, axis }) => entry.widgets[axis.input];
  const withCells = axes.map((one, index) => ({ ...one, value: cell.values[index] })).filter(widgetOf);
  for (const one of withCells) {
    const { axis, queued, present, name, value } = one;
    const widget = widgetOf(one);
    if (axis.find == null) {
      const values = { [axis.input]: changes.get(widget) ?? widget.value }; // both axes may be in one list of rows
      const now = axis.each ? axis.values[queued.indexOf(value)] : value; // rows may have moved
      changes.set(widget, withValue(values, axis, now)[axis.input]);
      continue;
    }
    const ofText = withCells.filter((other) => widgetOf(other) === widget);
    const { text, places } = replaceWords(widget.value, ofText.map((other) => [other.axis, other.value]));
    changes.set(widget, text);
    const where = { find: value, origin: typedWords(axis), places: places[ofText.indexOf(one)], length: text.length };
    if (present) changes.set(compare.widgets[name], JSON.stringify({ ...present, ...where }));
  }
  return changes;
}

/** Which cell the workflow is set to, or -1. */
export function chosenCell(run) {
  const axes = axesOf(run);
  if (axes.some(({ lost }) => lost)) return -1;
  return run.comparison.cells.findIndex((cell) => {
    const changes = changesFor(run.compare, axes, cell);
    const wanted = ({ entry, axis }) => valueIn({ [axis.input]: changes.get(entry.widgets[axis.input]) }, axis);
    return axes.every((one) => one.entry.widgets[one.axis.input] && wanted(one) === valueIn(one.entry.values, one.axis));
  });
}

/** The seeds that a grid was drawn with. The server knows those that another pack chose as the job was sent. */
function seedsOf({ then, comparison }) {
  const rolling = upstreamOf(then.entries, then.compare).flatMap((entry) =>
    rollingInputs(entry).map((input) => ({ entry, input, value: entry.values[input] })),
  );
  const sent = comparison.seeds.map(({ node, ...seed }) => ({ entry: then.entries.get(node), ...seed }));
  return [...sent, ...rolling]; // a report from the cache may have another job's ids
}

/** Set the workflow to a cell's values, and to the seeds that it was drawn with. Returns why not, if it cannot. */
export function choose(run, cell) {
  const axes = axesOf(run);
  const lost = axes.find((one) => one.lost)?.lost;
  if (lost) return lost;
  const changes = new Map();
  for (const { entry, input, value } of seedsOf(run)) {
    const widget = followed(run.entries, entry)?.widgets[input];
    if (widget) changes.set(widget, value);
  }
  setWidgets(new Map([...changes, ...changesFor(run.compare, axes, cell)]));
  return undefined;
}
