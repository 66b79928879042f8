// A row's range: a part of the denoising, or some steps. It has one kind or the other.

import { strengthInput, textInput } from "./controls.js";
import { isOurs } from "./identity.js";
import { readNumber, withoutNoise } from "./numbers.js";
import { element, warn } from "./views.js";

const LAST_STEP = 10000;
const KEEP_RANGES = ["WeightloomApplyLoras", "WeightloomRegion"];
export const WHOLE_RANGE = { start: 0, end: 1, start_at_step: 0, end_at_step: LAST_STEP };

/** All four fields, from a row or from anything else that has some of them. */
export const rangeOf = (data) =>
  Object.fromEntries(Object.entries(WHOLE_RANGE).map(([field, usual]) => [field, Number(data[field] ?? usual)]));

const countsSteps = ({ start_at_step, end_at_step }) => start_at_step !== 0 || end_at_step < LAST_STEP;
const isPartOfDenoising = ({ start, end }) => start !== 0 || end !== 1;
export const isSameRange = (one, other) => JSON.stringify(rangeOf(one)) === JSON.stringify(rangeOf(other));

/** Whether two ranges are known to share a step. Of two kinds, only a sampler can tell. */
export function overlap(one, other) {
  if ([one, other].some(countsSteps) && [one, other].some(isPartOfDenoising)) return false;
  const meet = (from, to) => one[from] < other[to] && other[from] < one[to];
  return meet("start", "end") && meet("start_at_step", "end_at_step");
}

export function rangeProblem(range) {
  if (countsSteps(range) && isPartOfDenoising(range)) return "It has two kinds of range. Open the row, and choose one.";
  if (range.start < 0 || range.end > 1) return "Start and end go from 0 to 1. Type 0.33, or 33%.";
  const isEmpty = range.start >= range.end || range.start_at_step >= range.end_at_step;
  return isEmpty && "Start must be less than end.";
}

/** Why one of the nodes that take a stack would refuse a LoRA with this range, or nothing. */
export function whyRefused(range, takers) {
  const bakes = ({ node }) => isOurs(node) && !KEEP_RANGES.includes(node.comfyClass) && node.outputs?.[0]?.type !== "CLIP";
  const title = takers.find(bakes)?.node.title.replace(" (Weightloom)", "");
  const hasRange = countsSteps(range) || isPartOfDenoising(range);
  return hasRange && title && `${title} bakes LoRAs in, so it takes no range. Use Apply LoRAs, or take the range off.`;
}

function stepsText({ start_at_step, end_at_step }) {
  const first = start_at_step + 1;
  if (end_at_step >= LAST_STEP) return `from step ${first}`;
  return first === end_at_step ? `step ${first}` : `steps ${first}–${end_at_step}`;
}

/** What a closed row shows of its range, or nothing. */
export function rangeView(range) {
  if (countsSteps(range)) return element("b", "", stepsText(range));
  if (!isPartOfDenoising(range)) return null;
  const [from, to] = [range.start, range.end].map((share) => withoutNoise(100 * share));
  const bar = element("i", "");
  Object.assign(bar.style, { left: `${from}%`, right: `${100 - to}%` });
  return element("b", "", element("span", "weightloom-steps", bar), `denoising ${from}–${to}%`);
}

/** Empty is `usual`. What is no whole number is put back. */
function stepInput(label, value, usual, placeholder, onChange) {
  const text = () => (value === usual ? "" : String(value));
  const input = textInput(label, text(), placeholder, (typed) => {
    const number = typed.trim() ? readNumber(typed) : usual;
    if (Number.isInteger(number) && number >= 0) value = Math.min(number, LAST_STEP);
    else warn(`${label} is as it was`, "Type a whole number of steps. For a share such as 33%, choose denoising.");
    input.value = text();
    onChange(value);
  });
  return Object.assign(input, { className: "weightloom-step", inputMode: "numeric" });
}

/** The inputs of a row's range. They change `data`, and then call `save`. */
export function rangeEditor(data, save) {
  const setter = (field) => (value) => {
    if (value === WHOLE_RANGE[field]) delete data[field];
    else data[field] = value;
    save();
  };
  const kind = element("select", "", new Option("denoising"), new Option("steps"));
  kind.ariaLabel = "Kind of range";
  kind.value = countsSteps(rangeOf(data)) ? "steps" : "denoising";
  const edges = element("span", "weightloom-range");
  function showEdges() {
    const { start, end, start_at_step, end_at_step } = rangeOf(data);
    if (kind.value === "steps") {
      edges.title = "As in KSampler (Advanced): 0 to 2 is the first two steps of each sampler";
      const from = stepInput("Start at step", start_at_step, 0, "0", setter("start_at_step"));
      edges.replaceChildren(from, "to", stepInput("End at step", end_at_step, LAST_STEP, "end", setter("end_at_step")));
    } else {
      edges.title = "From 0 to 1, as ComfyUI's start_percent. How many steps that is depends on the scheduler";
      edges.replaceChildren(strengthInput("Start", start, setter("start")), "to", strengthInput("End", end, setter("end")));
    }
  }
  kind.addEventListener("change", () => {
    for (const field of kind.value === "steps" ? ["start", "end"] : ["start_at_step", "end_at_step"]) delete data[field];
    showEdges();
    save();
  });
  showEdges();
  return element("span", "weightloom-range", kind, edges);
}
