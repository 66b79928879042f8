// An axis of Compare, as its JSON has it: {node, input, values}. With {row, field} it varies a row of the LoRAs
// node, with {field} another pack's row, with {find} some words of a text, and with {each} which rows are on.

import { WHOLE_RANGE } from "./range.js";
import { parseRows } from "./rows.js";

const ROW_DEFAULTS = { on: true, strength: 1, block_weights: "", ...WHOLE_RANGE };

/** Nothing for empty text, and null for text that is no axis. */
export function parseAxis(text) {
  if (!text?.trim()) return undefined;
  try {
    const axis = JSON.parse(text);
    return Array.isArray(axis.values) && axis.node != null ? axis : null;
  } catch {
    return null;
  }
}

/** The rows that an axis with `each` turns on and off. */
export const eachRow = ({ values = [] }) => values.filter(Number.isInteger);

/** What an axis's input is set to now, among a node's values. */
export function valueIn(values, axis) {
  const { input, row, field, each } = axis;
  if (each) return String(eachRow(axis).map((one) => valueIn(values, { input, row: one, field: "on" })));
  if (field == null) return values[input];
  if (row == null) return values[input]?.[field];
  const data = parseRows(values[input])?.[row];
  return data && (data[field] ?? (field === "strength_clip" ? (data.strength ?? 1) : ROW_DEFAULTS[field]));
}

/** Whether an axis with `each` has this row on in the cell of this value. */
function isOn(row, each, value) {
  if (value === "all" || value === "none") return value === "all";
  return each === "only" ? row === value : row !== value;
}

/** A node's values, with an axis's input set to this. */
export function withValue(values, axis, value) {
  const { input, row, field, each } = axis;
  if (each) {
    const setRow = (now, one) => withValue(now, { input, row: one, field: "on" }, isOn(one, each, value));
    return eachRow(axis).reduce(setRow, values);
  }
  if (field == null) return { ...values, [input]: value };
  if (row == null) return { ...values, [input]: { ...values[input], [field]: value } };
  const rows = parseRows(values[input]);
  if (!rows?.[row]) return values;
  if (field === "name" && value !== rows[row].name) delete rows[row].trigger_words; // they were the other LoRA's
  rows[row][field] = value ?? undefined; // which JSON leaves out
  return { ...values, [input]: JSON.stringify(rows) };
}
