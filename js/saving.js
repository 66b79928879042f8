// The Save button, which runs one node that writes, and changes nothing in the workflow.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { flatten } from "./graph.js";
import { activeTab, keepRefusals, submit } from "./runs.js";
import { withSeedsAsSeen } from "./seeds.js";
import { button, element, warn } from "./views.js";

/** Not through app.queuePrompt, which lets seeds move on, and drops a job while it is queueing another. */
async function save(node, onChange) {
  const entries = flatten(app.rootGraph);
  const uses = [...entries.values()].filter((entry) => entry.node === node && !entry.off);
  const ids = uses.map(({ id }) => id);
  if (!ids.length) return warn("Turn this node on to save.");
  let submission;
  try {
    const prompt = await withSeedsAsSeen(activeTab() ?? app, entries, () => {
      submission = submit({ isSave: true });
      return app.graphToPrompt();
    });
    for (const id of ids) prompt.output[id].inputs.save_when = "now";
    await api.queuePrompt(0, prompt, { partialExecutionTargets: ids });
  } catch (error) {
    keepRefusals(submission, error.response?.node_errors);
    warn("Nothing was saved.", String(error));
    onChange();
  }
}

/** Returns {root, update}, or nothing for a node that does not write. */
export function saveButton(node, onChange) {
  if (!node.widgets?.some(({ name }) => name === "save_when")) return undefined;
  const always = element("p", "weightloom-label", "Run saves it too, whenever it has changed.");
  const label = "Save what is set now, with the seeds of the last picture";
  const press = button("weightloom-save", label, () => save(node, onChange), "Save");
  return {
    root: element("div", "", press, always),
    update: ({ values }) => (always.hidden = values.save_when !== "every run"),
  };
}
