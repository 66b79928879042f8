// The Save button, which runs one node that writes, and changes nothing in the workflow.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { flatten } from "./graph.js";
import { keepRefusals, submit } from "./runs.js";
import { button, element } from "./views.js";

const warn = (summary, detail) => app.extensionManager?.toast?.add({ severity: "warn", summary, detail, life: 8000 });

/** Not through app.queuePrompt, which lets seeds move on, and drops a job while it is queueing another. */
async function save(node, onChange) {
  const uses = [...flatten(app.rootGraph).values()].filter((entry) => entry.node === node && !entry.off);
  const ids = uses.map(({ id }) => id);
  if (!ids.length) return warn("Turn this node on to save.");
  const submission = submit();
  try {
    const prompt = await app.graphToPrompt();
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
  const label = "Save what is set now, without drawing a picture";
  const press = button("weightloom-save", label, () => save(node, onChange), "Save");
  return {
    root: element("div", "", press, always),
    update: ({ values }) => (always.hidden = values.save_when !== "every run"),
  };
}
