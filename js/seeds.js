// The values that ComfyUI has rolled after a run, such as seeds. Those are no change, and one that a person types is.

import { followed, identityOf, marked } from "./identity.js";

const MAX_REMEMBERED = 300;

const byTab = new WeakMap();

function stateOf(tab) {
  if (!byTab.has(tab)) byTab.set(tab, { rolls: new Map(), seen: new Map() });
  return byTab.get(tab);
}

const keyOf = (entry, input) => `${identityOf(entry)} ${input}`;
const movesOn = (widget) => widget?.linkedWidgets?.some(({ value }) => /^(increment|decrement|randomize)/.test(value));

/** The inputs of an entry that get another value after each run. One on a subgraph's node has its control inside. */
export function rollingInputs({ node, widgets }) {
  const own = (input) => node.widgets?.find(({ name }) => name === input);
  return Object.keys(widgets).filter((input) => movesOn(widgets[input]) || movesOn(own(input)));
}

/** To be called once the host has queued a job and rolled its seeds. `entries` are as they were queued. */
export function noteRolls({ tab, entries }) {
  const { rolls } = stateOf(tab);
  for (const entry of entries.values()) {
    for (const input of rollingInputs(entry)) {
      const [ran, rolled] = [entry.values[input], entry.widgets[input].value];
      if (ran === rolled) continue;
      marked(entry.node);
      const last = rolls.get(keyOf(entry, input));
      const earlier = last?.rolled === ran ? last.earlier.slice(-MAX_REMEMBERED) : [];
      rolls.set(keyOf(entry, input), { rolled, earlier: [...earlier, ran] });
    }
  }
}

/** To be called with a job that has drawn its pictures. */
export function noteSeen({ tab, entries }) {
  stateOf(tab).seen = entries;
}

/** If ComfyUI rolled an input's present value, the values that it had in the runs before. */
export function rolledFrom(tab, entry, input) {
  const roll = stateOf(tab).rolls.get(keyOf(entry, input));
  return roll && roll.rolled === entry.values[input] ? roll.earlier : [];
}

/** Await `action` with each rolled value put back to the one that drew the last picture. */
export async function withSeedsAsSeen(tab, entries, action) {
  const rolled = new Map();
  for (const entry of entries.values()) {
    for (const [input, widget] of Object.entries(entry.widgets)) {
      const earlier = rolledFrom(tab, entry, input);
      if (!earlier.length) continue;
      const seen = followed(stateOf(tab).seen, entry)?.values[input];
      rolled.set(widget, entry.values[input]);
      widget.value = earlier.includes(seen) ? seen : earlier.at(-1);
    }
  }
  try {
    return await action();
  } finally {
    for (const [widget, value] of rolled) widget.value = value;
  }
}
