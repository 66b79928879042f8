// How a node and all that feeds it are set. It has no ids or marks, so it outlasts packing and unpacking.

import { withValue } from "./axes.js";
import { upstreamOf } from "./graph.js";
import { MARK } from "./identity.js";
import { parseRows } from "./rows.js";
import { rolledFrom } from "./seeds.js";
import { axesOfText, locatedAxes } from "./subjects.js";
import { replaceWords } from "./words.js";

/** JSON whose fields are in order, without marks. */
function plainText(data) {
  const isObject = (value) => value && typeof value === "object" && !Array.isArray(value);
  const fieldsOf = (value) => Object.entries(value).filter(([key]) => key !== MARK);
  const inOrder = (value) => Object.fromEntries(fieldsOf(value).sort(([a], [b]) => (a < b ? -1 : 1)));
  return JSON.stringify(data, (_, value) => (isObject(value) ? inOrder(value) : value));
}

/** An entry's values, less what a click on one of the cells of `compare` sets. */
function valuesBesideAxes(entry, compare, axes, upstream) {
  let values = { ...entry.values };
  for (const { name, axis, entry: subject } of axes) {
    const { input, row, field, each } = axis;
    if (entry === compare) values[name] = [upstream.indexOf(subject), input, row, field, each, axis.values];
    if (entry !== subject) continue;
    if (axis.find == null) values = withValue(values, axis, null);
    else {
      const ofText = axesOfText(axes, entry, input);
      values[input] = replaceWords(String(entry.values[input]), ofText.map((one) => [one.axis, `\0${one.name}`])).text;
    }
  }
  return values;
}

/** One item for the node and for each before it. A Compare node's leaves out what its axes vary. */
export function signatureOf(entries, entry) {
  const upstream = upstreamOf(entries, entry);
  const isCompare = entry.node.comfyClass === "WeightloomCompare";
  const axes = isCompare ? locatedAxes(entries, entry).filter(({ axis }) => axis) : [];
  return upstream.map((one) => {
    const values = valuesBesideAxes(one, entry, axes, upstream);
    if (one.node.comfyClass === "WeightloomLoras" && values.loras) values.loras = parseRows(values.loras) ?? values.loras;
    const links = one.links.map(({ name, id, slot }) => [name, upstream.indexOf(entries.get(id)), slot]);
    return JSON.parse(plainText({ type: one.node.comfyClass, links, values }));
  });
}

/** Whether a node is set otherwise than it was. A seed that ComfyUI has rolled since is no change. */
export function hasChanged(tab, then, entries, entry) {
  const now = signatureOf(entries, entry);
  upstreamOf(entries, entry).forEach((one, index) => {
    for (const [input, value] of Object.entries(then[index]?.values ?? {})) {
      if (rolledFrom(tab, one, input).includes(value)) now[index].values[input] = value;
    }
  });
  return plainText(now) !== plainText(then);
}
