// The settings of our own nodes that cannot change the picture, as the workflow is wired and set.

import { valueIn } from "./axes.js";
import { isOurs } from "./identity.js";
import { WHOLE_RANGE } from "./range.js";

const MERGES = ["WeightloomMerge", "WeightloomMergeMany"];
const PRECISION_INPUTS = ["precision", "keep_layers", "convrot", "fast_fp8"];
// For each setting, the one that it depends on, and which of that one's values give it an effect.
const NEEDS = {
  keep_layers: ["precision", (value) => !["keep", "bf16", "fp16", "fp32"].includes(value)],
  convrot: ["precision", (value) => value === "int8"],
  fast_fp8: ["precision", (value) => ["fp8_scaled", "keep"].includes(value)],
  density: ["method", (value) => ["ties", "dare"].includes(value)],
  seed: ["method", (value) => value === "dare"],
};

const OTHER_KIND_OF_RANGE = {
  start: ["start_at_step", "end_at_step"],
  end: ["start_at_step", "end_at_step"],
  start_at_step: ["start", "end"],
  end_at_step: ["start", "end"],
};

/** Each node that takes an entry's first output, with the link. */
function usesOf(entry, upstream) {
  const fromIt = ({ id, slot }) => id === entry.id && slot === 0;
  return upstream.flatMap((user) => user.links.filter(fromIt).map((link) => ({ user, link })));
}

/** Whether a model goes nowhere but into merges, and is the first model of none. */
function isOnlyMergedIn(entry, upstream) {
  const isMergedIn = ({ user, link }) => {
    if (user.node.comfyClass === "WeightloomApplyLoras") return link.type === "MODEL" && isOnlyMergedIn(user, upstream);
    const first = user.links.find(({ name }) => name.startsWith("model"));
    return MERGES.includes(user.node.comfyClass) && link !== first;
  };
  const uses = usesOf(entry, upstream);
  return uses.length > 0 && uses.every(isMergedIn);
}

/** Whether a stack may get to a text encoder. Another pack's node may do anything with it. */
function mayReachEncoder(entry, upstream) {
  return usesOf(entry, upstream).some(({ user }) => {
    if (!isOurs(user.node) || user.links.some(({ type }) => type === "CLIP")) return true;
    const type = user.node.outputs[0]?.type;
    return type === "CLIP" || (type === "LORA_STACK" && mayReachEncoder(user, upstream));
  });
}

/** Why a setting can have no effect, or nothing. `other` is the other axis, as {entry, axis}. */
export function whyIdle({ entry, place }, upstream, other) {
  const valuesAt = (at) => {
    const isVaried = other?.entry === entry && ["input", "row", "field"].every((key) => other.axis[key] === at[key]);
    return isVaried ? other.axis.values : [valueIn(entry.values, at)];
  };
  const name = place.field ?? place.input;
  if (place.each) return undefined;
  if (place.field && name !== "on" && valuesAt({ ...place, field: "on" }).every((on) => on === false)) {
    return "Its row is off.";
  }
  if (!isOurs(entry.node)) return undefined;
  if (name === "allow_unmatched") return "It only decides whether a LoRA is refused.";
  if (name === "place" && entry.links.some((link) => link.name === "mask")) return "Its mask is used instead.";
  const isSet = (edge) =>
    valuesAt(place.field ? { ...place, field: edge } : { input: edge }).some(
      (value) => value != null && Number(value) !== WHOLE_RANGE[edge],
    );
  if (OTHER_KIND_OF_RANGE[name]?.some(isSet)) return "The LoRA has the other kind of range. Take that off first.";
  if (name === "strength_clip" && !mayReachEncoder(entry, upstream)) return "These LoRAs go to no text encoder.";
  if (PRECISION_INPUTS.includes(name) && isOnlyMergedIn(entry, upstream)) {
    return "A merge has the precision of its first model, unless another has more blocks.";
  }
  const [needed, gives] = NEEDS[name] ?? [];
  if (needed in entry.values && !valuesAt({ input: needed }).some(gives)) {
    return `It does nothing with this ${needed}.`;
  }
  return undefined;
}
