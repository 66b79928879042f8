// Which node and row an axis varies. Ids change when nodes are pasted or unpacked, and rows move. So the subject
// carries a mark, the axis has the same one in `marks`, and what is queued has the ids and row numbers of that moment.

import { eachRow, parseAxis } from "./axes.js";
import { upstreamOf } from "./graph.js";
import { MARK, markOf, marked, newMark } from "./identity.js";
import { parseRows } from "./rows.js";
import { occurrences, placesOf, replaceWords } from "./words.js";

const NODE_GONE = "What it varied no longer leads to the picture. Choose again.";
const ROW_GONE = "The row that it varied has been removed. Choose again.";
const OVERLAP = "Across and Down replace some of the same words. Choose others for one of them.";
export const NOT_IN_TEXT = "Those words are not in the text. Type whole words, as they stand there.";
const BRACKETS = { x: "«»", y: "‹›" };

const prefixOf = (id) => id.slice(0, id.lastIndexOf(":") + 1);

/** How an axis names a node: without the subgraph that it shares with Compare, since each copy of that has its own. */
export function nameOf(entry, compare) {
  const prefix = prefixOf(compare.id);
  return entry.id.startsWith(prefix) ? entry.id.slice(prefix.length) : entry.id;
}

/** As the server finds it. */
function findById(axis, compare, candidates) {
  const subgraphs = compare.id.split(":").slice(0, -1);
  for (let depth = subgraphs.length; depth >= 0; depth--) {
    const found = candidates.find(({ id }) => id === [...subgraphs.slice(0, depth), axis.node].join(":"));
    if (found) return found;
  }
  const moved = candidates.filter(({ node }) => String(node.id) === String(axis.node).split(":").at(-1));
  return moved.length === 1 ? moved[0] : undefined;
}

function findNode(axis, compare, upstream) {
  if (!axis.marks?.node) return findById(axis, compare, upstream);
  const found = upstream.filter(({ node }) => markOf(node) === axis.marks.node);
  return found.length === 1 ? found[0] : findById(axis, compare, found); // its subgraph may be used twice
}

/** The part of an axis that says where its row is now, or nothing if that has gone. */
function findRow({ input, row, each, marks, ...axis }, { values }) {
  if (each) {
    const rows = parseRows(values[input]) ?? [];
    const indexOf = (one) => (marks?.rows ? rows.findIndex((data) => data[MARK] === marks.rows[one]) : one);
    const found = axis.values.map((value) => (Number.isInteger(value) ? indexOf(value) : value));
    return eachRow({ values: found }).every((one) => rows[one]) && { values: found };
  }
  if (row == null) {
    const isIt = (name) => (marks?.row ? values[name]?.[MARK] === marks.row : name === input);
    const name = Object.keys(values).find(isIt);
    return name && { input: name };
  }
  const rows = parseRows(values[input]) ?? [];
  const index = marks?.row ? rows.findIndex((data) => data[MARK] === marks.row) : row;
  return rows[index] && { row: index };
}

/** Returns {entry, axis} with the axis as it stands now, or {lost} with the reason. */
export function locate(axis, compare, upstream) {
  const entry = findNode(axis, compare, upstream);
  if (!entry) return { lost: NODE_GONE };
  const row = axis.field == null && !axis.each ? {} : findRow(axis, entry);
  return row ? { entry, axis: { ...axis, node: nameOf(entry, compare), ...row } } : { lost: ROW_GONE };
}

/** Each axis that is set, with its widget's name, and where its subject is now. */
export function locatedAxes(entries, compare, texts = compare.values) {
  const upstream = upstreamOf(entries, compare).slice(1);
  const names = ["x", "y"].filter((name) => parseAxis(texts[name]));
  return names.map((name) => ({ name, ...locate(parseAxis(texts[name]), compare, upstream) }));
}

/** Those of the located axes that replace words in this input of this entry. */
export const axesOfText = (axes, entry, input) =>
  axes.filter((one) => one.entry === entry && one.axis.input === input && one.axis.find != null);

/** Mark what an axis varies, unless it has a mark, and return the marks. It changes the workflow. */
export function markSubject({ input, row, field, each }, entry) {
  const node = marked(entry.node);
  if (field == null && !each) return { node };
  const widget = entry.widgets[input];
  const rows = row == null && !each ? null : parseRows(widget.value);
  const chosen = each ? rows : [rows ? rows[row] : { ...widget.value }];
  const marks = chosen.map((data) => (data[MARK] ??= newMark()));
  widget.value = rows ? JSON.stringify(rows) : chosen[0];
  return each ? { node, rows: marks } : { node, row: marks[0] };
}

/** One of a prompt box's draws from {a|b}, made by the box itself. Any other widget sends what it has. */
function asPromptBoxSends(widget, text) {
  if (!widget?.dynamicPrompts || !widget.serializeValue) return text;
  const own = widget.value;
  try {
    widget.value = String(text);
    return widget.serializeValue();
  } finally {
    widget.value = own;
  }
}

/** The server replaces `find` wherever its letters are. If that is not right, it gets a text with the places marked. */
function wordsForServer({ name, entry, axis }, axes) {
  const text = String(entry.values[axis.input]);
  if (!placesOf(text, axis).length) return { problem: NOT_IN_TEXT };
  const ofText = axesOfText(axes, entry, axis.input);
  const bracketed = (which, find) => BRACKETS[which][0] + find + BRACKETS[which][1];
  const replaced = replaceWords(text, ofText.map((one) => [one.axis, bracketed(one.name, one.axis.find)]));
  if (replaced.overlaps) return { problem: OVERLAP };
  const isPlain = (one) => String(placesOf(text, one.axis)) === String(occurrences(text, one.axis.find));
  if (ofText.every(isPlain)) return { find: axis.find };
  return { find: bracketed(name, axis.find), text: asPromptBoxSends(entry.widgets[axis.input], replaced.text) };
}

/** The text of the axis `name` as it is queued. */
export function forServer(name, text, entries, compare) {
  const given = parseAxis(text);
  if (!given) return text;
  const axes = locatedAxes(entries, compare, { ...compare.values, [name]: text });
  const own = axes.find((one) => one.name === name);
  if (own.lost) return given.marks ? JSON.stringify({ problem: own.lost }) : text;
  const { node, input, row, field, each, find, problem } = own.axis;
  const widget = own.entry.widgets[input];
  const values = own.axis.values.map((value) => asPromptBoxSends(widget, value));
  const words = find != null && widget && wordsForServer(own, axes);
  return JSON.stringify({ node, input, row, field, each, find, values, problem, ...words });
}
