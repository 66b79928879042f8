// An axis of Compare, as its JSON has it: {node, input, values}. With {row, field} it varies a row of the LoRAs
// node, with {field} another pack's row, and with {find} some words of a text.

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

/** What an axis's input is set to now, among a node's values. */
export function valueIn(values, { input, row, field }) {
  if (field == null) return values[input];
  if (row == null) return values[input]?.[field];
  const data = parseRows(values[input])?.[row];
  return data && (data[field] ?? (field === "strength_clip" ? (data.strength ?? 1) : ROW_DEFAULTS[field]));
}

/** A node's values, with an axis's input set to this. */
export function withValue(values, { input, row, field }, value) {
  if (field == null) return { ...values, [input]: value };
  if (row == null) return { ...values, [input]: { ...values[input], [field]: value } };
  const rows = parseRows(values[input]);
  if (!rows?.[row]) return values;
  if (field === "name" && value !== rows[row].name) delete rows[row].trigger_words; // they were the other LoRA's
  rows[row][field] = value ?? undefined; // which JSON leaves out
  return { ...values, [input]: JSON.stringify(rows) };
}

/** A text with each of some words replaced, in one pass, as the server does it. */
export function replaced(text, replacements) {
  const escaped = [...replacements.keys()].map((words) => words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"));
  return text.replace(new RegExp(escaped.join("|"), "g"), (words) => replacements.get(words));
}
