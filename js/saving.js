// The Save button, which runs one node that writes, as if its save_when said "every run".

import { app } from "../../scripts/app.js";
import { flatten } from "./graph.js";
import { button, element } from "./views.js";

/** Returns {root, update}, or nothing for a node that does not write. */
export function saveButton(node) {
  const widget = node.widgets?.find(({ name }) => name === "save_when");
  if (!widget) return undefined;
  let isPressed = false;
  let isSaving = false;
  // The host queues in turn, so a run that was asked for earlier may be sent after the press.
  widget.beforeQueued = ({ isPartialExecution } = {}) => {
    isSaving = isPressed && isPartialExecution;
    if (isSaving) isPressed = false;
  };
  widget.serializeValue = () => {
    const value = isSaving ? "every run" : widget.value;
    isSaving = false;
    return value;
  };
  function save() {
    const uses = [...flatten(app.rootGraph).values()].filter((entry) => entry.node === node && !entry.off);
    const ids = uses.map(({ id }) => id);
    isPressed = ids.length > 0;
    if (isPressed) app.queuePrompt(0, 1, ids);
    else app.extensionManager?.toast?.add({ severity: "warn", summary: "Turn this node on to save.", life: 4000 });
  }
  const always = element("p", "weightloom-label", "Run saves it too, whenever it has changed.");
  const press = button("weightloom-save", "Save what is set now, without drawing a picture", save, "Save");
  return {
    root: element("div", "", press, always),
    update: ({ values }) => (always.hidden = values.save_when !== "every run"),
  };
}
