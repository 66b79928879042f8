// What a click on one of Compare's cells sets, and whether the workflow still is as the cells were drawn.

import { parseAxis, replaced, valueIn, withValue } from "./axes.js";
import { setWidgets } from "./controls.js";
import { signature, upstreamOf } from "./graph.js";
import { locate } from "./subjects.js";

const AXES = ["x", "y"];

/** Whether the frontend gives a widget another value after each run. */
const movesOn = (widget) => widget?.linkedWidgets?.some(({ value }) => /^(increment|decrement|randomize)/.test(value));
const isSeed = (entry, name) => name.endsWith("seed") || movesOn(entry.widgets[name]);

/** Each axis that is set, with its widget's name, and where its subject is now. */
function locatedAxes(entries, compare, texts = compare.values) {
  const upstream = upstreamOf(entries, compare).slice(1);
  const names = AXES.filter((name) => parseAxis(texts[name]));
  return names.map((name) => ({ name, ...locate(parseAxis(texts[name]), compare, upstream) }));
}

/** As `signature`, less what a click on one of Compare's cells sets: its axes, and seeds. */
export function signatureOf(entries, entry) {
  if (entry.node.comfyClass !== "WeightloomCompare") return signature(entries, entry);
  const axes = locatedAxes(entries, entry).filter(({ axis }) => axis);
  return signature(entries, entry, (one) => {
    let values = Object.fromEntries(Object.entries(one.values).filter(([name]) => !isSeed(one, name)));
    for (const { name, axis, entry: subject } of axes) {
      if (one === entry) values[name] = { ...axis, find: undefined };
      if (one !== subject) continue;
      const rest = axis.find ? String(values[axis.input]).replaceAll(axis.find, `\0${name}`) : null;
      values = withValue(values, axis, rest);
    }
    return values;
  });
}

/** What a click will need to know of a Compare node that is being queued. */
export function snapshotOf(entries, compare) {
  const seeds = [];
  for (const entry of upstreamOf(entries, compare)) {
    for (const [input, value] of Object.entries(entry.values)) {
      if (movesOn(entry.widgets[input])) seeds.push({ node: entry.id, input, value });
    }
  }
  const texts = locatedAxes(entries, compare).map(({ entry, axis }) => axis?.find && entry.values[axis.input]);
  return { axes: { x: compare.values.x, y: compare.values.y }, texts, seeds };
}

/** The axes that a grid was drawn with. One that came through a link is known only from the report. */
function axesOf({ entries, compare, comparison, snapshot }) {
  const axes = locatedAxes(entries, compare, snapshot.axes);
  if (axes.length === comparison.axes.length) return axes.map((one, index) => ({ ...one, text: snapshot.texts[index] }));
  return comparison.axes.map((axis) => {
    const entry = entries.get(axis.node);
    return entry ? { entry, axis, text: entry.values[axis.input] } : { lost: "Its node has been removed." };
  });
}

/** The value that a cell gives each widget that its axes vary. */
function changesFor(axes, cell) {
  const changes = new Map();
  const replacements = new Map();
  axes.forEach(({ entry, axis, text }, index) => {
    const widget = entry.widgets[axis.input];
    if (!widget) return;
    if (axis.find) {
      replacements.set(widget, (replacements.get(widget) ?? new Map()).set(axis.find, cell.values[index]));
      changes.set(widget, replaced(text, replacements.get(widget)));
    } else {
      const values = { [axis.input]: changes.get(widget) ?? widget.value }; // both axes may be in one list of rows
      changes.set(widget, withValue(values, axis, cell.values[index])[axis.input]);
    }
  });
  return changes;
}

/** Which cell the workflow is set to, or -1. `run` is {entries, compare, comparison, snapshot}. */
export function chosenCell(run) {
  const axes = axesOf(run);
  if (axes.some(({ lost }) => lost)) return -1;
  const now = axes.map(({ entry, axis }) => valueIn(entry.values, axis));
  const wanted = (cell, { entry, axis }, index) =>
    axis.find ? changesFor(axes, cell).get(entry.widgets[axis.input]) : cell.values[index];
  return run.comparison.cells.findIndex((cell) => axes.every((one, index) => wanted(cell, one, index) === now[index]));
}

/** Set the workflow to a cell's values, and to the seeds that it was drawn with. Returns why not, if it cannot. */
export function choose(run, cell) {
  const { entries, compare, comparison, snapshot } = run;
  const axes = axesOf(run);
  if (axes.some(({ lost }) => lost)) return "What this picture varied is no longer in the workflow. Run it again.";
  const changes = new Map();
  for (const { node, input, value } of [...snapshot.seeds, ...comparison.seeds]) {
    const widget = entries.get(node)?.widgets[input];
    if (widget) changes.set(widget, value);
  }
  for (const [widget, value] of changesFor(axes, cell)) changes.set(widget, value);

  // The next run must look for the words that are in the text now.
  axes.forEach(({ name, axis }, index) => {
    const present = parseAxis(compare.values[name]);
    const isSameAxis = present?.find && present.marks?.node === axis.marks?.node && present.input === axis.input;
    if (axis.find && isSameAxis && cell.values[index]) {
      changes.set(compare.widgets[name], JSON.stringify({ ...present, find: cell.values[index] }));
    }
  });
  setWidgets(changes);
  return undefined;
}
