// Which node and row an axis varies. Ids change when nodes are pasted or unpacked, and rows move. So the subject
// carries a mark, the axis has the same one in `marks`, and what is queued has the ids and row numbers of that moment.

import { parseAxis } from "./axes.js";
import { upstreamOf } from "./graph.js";
import { parseRows } from "./rows.js";

export const MARK = "weightloom_mark";
const NODE_GONE = "What it varied no longer leads to the picture. Choose again.";
const ROW_GONE = "The row that it varied has been removed. Choose again.";

const newMark = () => Math.random().toString(36).slice(2, 10);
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
  const marked = upstream.filter(({ node }) => node.properties?.[MARK] === axis.marks.node);
  return marked.length === 1 ? marked[0] : findById(axis, compare, marked); // a copy of a node has its mark too
}

/** The part of an axis that says where its row is now, or nothing if that has gone. */
function findRow({ input, row, marks }, { values }) {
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
  const row = axis.field == null ? {} : findRow(axis, entry);
  return row ? { entry, axis: { ...axis, node: nameOf(entry, compare), ...row } } : { lost: ROW_GONE };
}

/** Mark what an axis varies, unless it has a mark of its own, and return the marks. It changes the workflow. */
export function markSubject({ input, row, field }, entry, upstream) {
  const { properties } = entry.node;
  const isShared = upstream.some(({ node }) => node !== entry.node && node.properties?.[MARK] === properties[MARK]);
  if (!properties[MARK] || isShared) properties[MARK] = newMark();
  if (field == null) return { node: properties[MARK] };

  const widget = entry.widgets[input];
  const rows = row == null ? null : parseRows(widget.value);
  const data = rows ? rows[row] : { ...widget.value };
  data[MARK] ??= newMark();
  widget.value = rows ? JSON.stringify(rows) : data;
  return { node: properties[MARK], row: data[MARK] };
}

/** Give marks to the axes of a workflow that has none, such as a template or one from the API. */
export function markAxes(entries, compare) {
  const upstream = upstreamOf(entries, compare).slice(1);
  for (const widget of [compare.widgets.x, compare.widgets.y]) {
    const axis = parseAxis(widget?.value);
    const { entry } = axis && !axis.marks ? locate(axis, compare, upstream) : {};
    if (entry) widget.value = JSON.stringify({ ...axis, marks: markSubject(axis, entry, upstream) });
  }
}

/** One of a prompt box's draws from {a|b}, made by the box itself. */
function asPromptBoxSends(widget, text) {
  const own = widget.value;
  try {
    widget.value = text;
    return widget.serializeValue();
  } finally {
    widget.value = own;
  }
}

/** The text of an axis as it is queued. */
export function forServer(text, entries, compare) {
  const given = parseAxis(text);
  if (!given) return text;
  const { entry, axis, lost } = locate(given, compare, upstreamOf(entries, compare).slice(1));
  if (lost) return given.marks ? JSON.stringify({ problem: lost }) : text;
  const { node, input, row, field, find, problem } = axis;
  const widget = entry.widgets[input];
  const isPromptBox = widget?.dynamicPrompts && widget.serializeValue;
  const values = isPromptBox ? axis.values.map((value) => asPromptBoxSends(widget, String(value))) : axis.values;
  return JSON.stringify({ node, input, row, field, find, values, problem });
}
