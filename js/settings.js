// The settings that Compare offers to vary, and the values that each starts with.

import { api } from "../../scripts/api.js";
import { valueIn } from "./axes.js";
import { namedParts } from "./controls.js";
import { wiredTo } from "./graph.js";
import { MARK, isOurs } from "./identity.js";
import { evenSteps } from "./numbers.js";
import { loraNames, rowNames, shortName } from "./picker.js";
import { WHOLE_RANGE } from "./range.js";
import { parseRows } from "./rows.js";
import { nameOf } from "./subjects.js";

const SUGGESTED = "Suggested";
const SUGGESTED_INPUTS = ["ratio", "method", "strength_model", "lora_name", "precision", "model_name", "feather"];
const BLOCK_INPUTS = ["block_ratios", "block_weights"];
const FROM_0_TO_1 = ["ratio", "strength", "strength_model", "strength_clip", "strengthTwo"];
const PRECISIONS = ["keep", "int8_convrot", "fp8_scaled"];
const ROW_FIELDS = {
  strength: { label: "strength", kind: "number", isSuggested: true },
  name: { label: "file", kind: "choice", options: loraNames, isSuggested: true },
  strength_clip: { label: "CLIP strength", kind: "number" },
  on: { label: "off and on", kind: "choice", options: () => [false, true] },
  block_weights: { label: "block weights", kind: "text" },
  start: { label: "start", kind: "number" },
  end: { label: "end", kind: "number" },
  start_at_step: { label: "start at step", kind: "number", whole: true },
  end_at_step: { label: "end at step", kind: "number", whole: true },
};

function kindOf(widget, declared) {
  if (typeof widget.value === "boolean") return { kind: "choice", options: () => [false, true] };
  const options = widget.options?.values;
  if (options) return { kind: "choice", options: () => (typeof options === "function" ? options(widget) : options) };
  if (typeof widget.value === "number") return { kind: "number", whole: declared === "INT" };
  return typeof widget.value === "string" ? { kind: "text" } : null;
}

/** `sibling` gives another setting of the same row or node. A range's edge must stay on its side of the other. */
function firstValues(name, current, sibling) {
  const edge = (field) => Number(sibling(field) ?? WHOLE_RANGE[field]);
  if (FROM_0_TO_1.includes(name.split(".").at(-1))) return evenSteps(0, 1, 5);
  if (name === "start" && current <= 1) return evenSteps(0, edge("end"), 6).slice(0, -1);
  if (name === "end" && current <= 1) return evenSteps(edge("start"), 1, 6).slice(1);
  if (name === "feather" && current <= 1) return [0, 0.05, 0.1, 0.2];
  if (name === "start_at_step") return evenSteps(0, 4, 5).filter((step) => step < edge("end_at_step"));
  if (name === "end_at_step") return evenSteps(1, 5, 5).map((step) => step + edge("start_at_step"));
  if (name.endsWith("seed") && Number.isInteger(current)) return evenSteps(current, current + 3, 4, true);
  if (name === "precision" && PRECISIONS.includes(current)) return PRECISIONS;
  return typeof current === "boolean" ? [false, true] : [current];
}

/** The text as it is, and then with each group of blocks turned off, or kept alone. No two of them act alike. */
async function blockValues(entries, { entry, place }, keepsOnly) {
  const current = valueIn(entry.values, place);
  const level = entry.values.ratio ?? 1;
  const lora = place.field ? valueIn(entry.values, { ...place, field: "name" }) : (entry.values.lora_name ?? "");
  const query = new URLSearchParams({ lora, weights: current, usual: level });
  for (const model of wiredTo(entries, entry)) query.append("wired_to", model);
  const groups = await (await api.fetchApi(`/weightloom/blocks?${query}`)).json();
  if (!groups.length) throw new Error("Connect a model and choose its file, so that its blocks are known.");

  const blocks = 1 + Math.max(...groups.flatMap(([group]) => group.match(/^\d+|(?<=-)\d+/g) ?? []));
  const named = namedParts(current, blocks);
  const on = groups.filter(([, isOn]) => isOn).map(([group]) => group);
  const others = groups.map(([group]) => group).filter((group) => String(on) !== group);
  const lists = keepsOnly
    ? others.map((group) => ["all=0", `${group}=${level || 1}`])
    : on.map((group) => [...named, `${group}=0`]);
  return [named, ...lists].map((list) => list.join(", "));
}

/** The fields of an input that is an object, as each row of rgthree's Power Lora Loader is. */
function ofObject(input, fields) {
  const file = Object.keys(fields).find((field) => field === "lora" && typeof fields[field] === "string");
  if (!file) return [];
  return Object.entries(fields).flatMap(([field, value]) => {
    const about = field === file ? ROW_FIELDS.name : (ROW_FIELDS[field] ?? { label: field, ...kindOf({ value }) });
    const owner = shortName(fields[file]);
    return about.kind && field !== MARK ? [{ ...about, owner, place: { input, field } }] : [];
  });
}

function ofWidgets(entry) {
  const { required, optional } = entry.node.constructor.nodeData?.input ?? {};
  return Object.entries(entry.values).flatMap(([input, value]) => {
    if (value && typeof value === "object") return ofObject(input, value);
    const widget = entry.node.widgets.find(({ name }) => name === input);
    const [type, options] = { ...required, ...optional }[input] ?? [];
    const kind = widget && kindOf(widget, type);
    if (!kind) return [];
    const isSuggested = isOurs(entry.node) && SUGGESTED_INPUTS.includes(input);
    const whole = { ...kind, label: input, isSuggested, place: { input } };
    const part = { kind: "text", label: `replace words in ${input}`, place: { input, find: "" } };
    return options?.multiline ? [whole, part] : [whole];
  });
}

function ofRows(entry) {
  const rows = parseRows(entry.values.loras) ?? [];
  const ofEach = rowNames(rows).flatMap((owner, row) =>
    Object.entries(ROW_FIELDS).map(([field, about]) => ({ ...about, owner, place: { input: "loras", row, field } })),
  );
  const on = [...rows.keys()].filter((row) => rows[row].on !== false);
  const ofAll = [
    ["off", "turn off each LoRA", "all"],
    ["only", "only each LoRA", "none"],
  ].map(([each, label, first]) => {
    const suggest = () => [first, ...(on.length > 1 ? on : rows.keys())];
    return { kind: "rows", label, isSuggested: true, place: { input: "loras", each }, suggest };
  });
  return rows.length > 1 ? [...ofEach, ...ofAll] : ofEach;
}

/** Each has its `target` as in an axis, a `group` and a `label` for the list, a `kind`, and `suggest` for values. */
export function settingsOf(entries, compare, upstream) {
  const all = [];
  for (const entry of upstream) {
    const title = `${entry.node.title.replace(" (Weightloom)", "")} #${entry.node.id}`;
    for (const found of entry.node.comfyClass === "WeightloomLoras" ? ofRows(entry) : ofWidgets(entry)) {
      const name = found.place.field ?? found.place.input;
      const current = valueIn(entry.values, found.place);
      const setting = { ...found, entry, target: { node: nameOf(entry, compare), ...found.place } };
      const named = (label) => `${found.owner ?? title}: ${label}`;
      const group = found.isSuggested ? SUGGESTED : title;
      const sibling = (other) => valueIn(entry.values, found.place.field ? { ...found.place, field: other } : { input: other });
      const suggest = found.suggest ?? (() => ("find" in found.place ? [] : firstValues(name, current, sibling)));
      all.push({ ...setting, group, label: named(found.label), suggest });
      if (!BLOCK_INPUTS.includes(name) || !isOurs(entry.node)) continue;
      for (const [label, keepsOnly] of [
        ["turn off each group of blocks", false],
        ["keep only each group of blocks", true],
      ]) {
        const preset = { suggest: () => blockValues(entries, setting, keepsOnly), isPreset: true };
        all.push({ ...setting, ...preset, group: SUGGESTED, label: named(label) });
      }
    }
  }
  const rank = ({ group, place }) => (group !== SUGGESTED ? 2 : ["ratio", "loras"].includes(place.input) ? 0 : 1);
  return all.sort((a, b) => rank(a) - rank(b));
}
