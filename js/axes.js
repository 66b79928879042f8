// An axis of Compare, as its JSON has it: {node, input, values}, with {row, field} for a row of the LoRAs node.

import { signature, upstreamOf } from "./graph.js";
import { parseRows } from "./rows.js";

export const MAX_CELLS = 100;
const ROW_DEFAULTS = { on: true, strength: 1, block_weights: "" };
const SEED = /^(noise_)?seed$/;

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

const prefixOf = (id) => id.slice(0, id.lastIndexOf(":") + 1);

/** How an axis names a node: without the subgraph that it shares with Compare, since each copy of that has its own. */
export function nameOf(entry, compare) {
  const prefix = prefixOf(compare.id);
  return entry.id.startsWith(prefix) ? entry.id.slice(prefix.length) : entry.id;
}

/** The entry that an axis names, found as the server finds it. */
export function findNode(axis, compare, upstream) {
  const subgraphs = compare.id.split(":").slice(0, -1);
  for (let depth = subgraphs.length; depth >= 0; depth--) {
    const found = upstream.find(({ id }) => id === [...subgraphs.slice(0, depth), axis.node].join(":"));
    if (found) return found;
  }
  const moved = upstream.filter(({ node }) => String(node.id) === String(axis.node).split(":").at(-1));
  return moved.length === 1 ? moved[0] : undefined;
}

/** What an axis's input is set to now, among a node's values. */
export function valueIn(values, { input, row, field }) {
  if (row == null) return values[input];
  const data = parseRows(values[input])?.[row];
  return data && (data[field] ?? (field === "strength_clip" ? (data.strength ?? 1) : ROW_DEFAULTS[field]));
}

/** A node's values, with an axis's input set to this. */
export function withValue(values, { input, row, field }, value) {
  if (row == null) return { ...values, [input]: value };
  const rows = parseRows(values[input]);
  if (!rows?.[row]) return values;
  if (field === "name" && value !== rows[row].name) delete rows[row].trigger_words; // they were the other LoRA's
  rows[row][field] = value ?? undefined; // which JSON leaves out
  return { ...values, [input]: JSON.stringify(rows) };
}

/** As `signature`, less what a click on one of Compare's cells sets: its axes, and seeds. */
export function signatureOf(entries, entry) {
  if (entry.node.comfyClass !== "WeightloomCompare") return signature(entries, entry);
  const upstream = upstreamOf(entries, entry);
  const axes = [entry.values.x, entry.values.y].map(parseAxis).filter(Boolean);
  return signature(entries, entry, (one) => {
    let values = Object.fromEntries(Object.entries(one.values).filter(([name]) => !SEED.test(name)));
    for (const axis of axes) if (findNode(axis, entry, upstream) === one) values = withValue(values, axis, null);
    return values;
  });
}

const tidy = (value) => (Number.isInteger(value) ? value : Number(value.toPrecision(6)));

export const evenSteps = (from, to, count) =>
  Array.from({ length: count }, (_, index) => tidy(from + ((to - from) * index) / Math.max(1, count - 1)));

/** Read "0 to 1 in 5 steps", "1 to 4", "0, 0.5, 1", or several of those. Throws with what to type instead. */
export function readNumbers(text, { whole }) {
  let plain = text.normalize("NFKC").replace(/[\u2010-\u2014\u2212]/g, "-");
  const hasDecimalCommas = !whole && !plain.includes(".") && /[;\s]/.test(plain.trim()); // as in 0,2 to 0,8
  if (hasDecimalCommas) plain = plain.replace(/(\d),(\d)/g, "$1.$2");
  const hint = "Type numbers such as 0, 0.5, 1, or a range such as 0 to 1 in 5 steps.";
  const values = plain.split(/[,;\u3001]/).flatMap((part) => {
    const range = part.trim().match(/^(\S+) +to +(\S+)(?: +in +(\d+)(?: +steps?)?)?$/i);
    if (!range) return part.split(/\s+/).filter(Boolean).map(Number);
    const [from, to] = [Number(range[1]), Number(range[2])];
    const count = range[3] ? Number(range[3]) : whole ? Math.abs(to - from) + 1 : 5;
    if (count > MAX_CELLS) throw new Error(`That is over the limit of ${MAX_CELLS} cells. Use fewer steps.`);
    return evenSteps(from, to, count).map((value) => (whole ? Math.round(value) : value));
  });
  if (!values.length || !values.every(Number.isFinite)) throw new Error(hint);
  if (whole && !values.every(Number.isInteger)) throw new Error("This setting takes only whole numbers.");
  return [...new Set(values)];
}

export function numbersAsText(values) {
  const isRange = values.length > 3 && String(evenSteps(values[0], values.at(-1), values.length)) === String(values);
  return isRange ? `${values[0]} to ${values.at(-1)} in ${values.length} steps` : values.join(", ");
}
