// A copy of a node comes with its original's mark. It is given its own, before the host notes the change for undo.

import { parseAxis } from "./axes.js";
import { upstreamOf } from "./graph.js";
import { MARK, isOurs, markOf, marked, newMark } from "./identity.js";
import { locate, markSubject } from "./subjects.js";

const seen = new WeakSet();

/** The axes that may have to follow a copy, or have no marks yet, each with its subject. */
function newAxes(entries) {
  const compares = [...entries.values()].filter(({ node }) => node.comfyClass === "WeightloomCompare" && !seen.has(node));
  return compares.flatMap((compare) => {
    const upstream = upstreamOf(entries, compare).slice(1);
    const copiedWithIt = upstream.filter(({ node }) => !seen.has(node));
    return [compare.widgets.x, compare.widgets.y].flatMap((widget) => {
      const axis = parseAxis(widget?.value);
      const entry = axis && (locate(axis, compare, copiedWithIt).entry ?? locate(axis, compare, upstream).entry);
      return entry ? [{ widget, axis, entry }] : [];
    });
  });
}

/** Leave each of our nodes, and each that an axis varies, with a mark that no other has. True if any node was new. */
export function markNewNodes(entries) {
  const nodes = [...new Set([...entries.values()].map(({ node }) => node))];
  const added = nodes.filter((node) => !seen.has(node));
  if (!added.length) return false;
  const axes = newAxes(entries);
  const taken = new Set(nodes.filter((node) => seen.has(node)).map(markOf));
  for (const node of added) {
    if (markOf(node) && taken.has(markOf(node))) node.properties[MARK] = newMark();
    taken.add(isOurs(node) ? marked(node) : markOf(node));
    seen.add(node);
  }
  for (const { widget, axis, entry } of axes) {
    if (axis.marks && axis.marks.node === markOf(entry.node)) continue;
    const marks = axis.marks ? { ...axis.marks, node: marked(entry.node) } : markSubject(axis, entry);
    widget.value = JSON.stringify({ ...axis, marks });
  }
  return true;
}
