import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { markNewNodes } from "./copies.js";
import { askAgain } from "./descriptions.js";
import { flatten } from "./graph.js";
import { isOurs } from "./identity.js";
import { Panel, after } from "./panel.js";
import { collectRefusals, forgetErrors, watchRuns } from "./runs.js";

const OLDEST_HOST = [0, 30];
const LOOK_EVERY_MS = 400; // no event says that the tab has changed, or that another pack has muted a node

const panels = new WeakMap();
let hasPanels = false;
let isScheduled = false;
let ownRefreshes = 0;
let hasNewNodes = false;

function markIfNew() {
  if (!hasNewNodes) return;
  hasNewNodes = false;
  if (!app.configuringGraph) markNewNodes(flatten(app.rootGraph));
}

function updatePanels() {
  isScheduled = false;
  collectRefusals();
  let entries = flatten(app.rootGraph);
  // A node may be added long after it is made. Marking it may change an axis, so look again.
  if (!app.configuringGraph && markNewNodes(entries)) entries = flatten(app.rootGraph);
  const ours = [...entries.values()].filter(({ node }) => panels.has(node));
  hasPanels = ours.length > 0;
  for (const node of new Set(ours.map(({ node }) => node))) {
    panels.get(node).update(
      entries,
      ours.filter((entry) => entry.node === node),
    );
  }
}

function updateSoon() {
  if (!isScheduled) requestAnimationFrame(updatePanels);
  isScheduled = true;
}

async function warnOfOldHost() {
  const version = (await api.getSystemStats()).system.comfyui_version ?? "0.0";
  const [major, minor] = version.match(/\d+/g).map(Number);
  if (major > OLDEST_HOST[0] || minor >= OLDEST_HOST[1]) return;
  const detail = `Weightloom needs ComfyUI ${OLDEST_HOST.join(".")} or newer, and this is ${version}. Update ComfyUI.`;
  app.extensionManager?.toast?.add({ severity: "error", summary: "Weightloom", detail });
}

/** With a package missing there are no nodes, and the server says which it is. */
async function warnOfUnfinishedInstall() {
  if (window.LiteGraph.registered_node_types.WeightloomMerge) return;
  const reply = await api.fetchApi("/weightloom/install_problem");
  if (!reply.ok) return;
  app.extensionManager?.toast?.add({ severity: "error", summary: "Weightloom", detail: await reply.json() });
}

/** For what is found while another node runs. It stays until it is closed, and is not shown twice at once. */
function showWarning(detail) {
  const isShown = [...document.querySelectorAll("[role=alert]")].some((toast) => toast.textContent.includes(detail));
  if (!isShown) app.extensionManager?.toast?.add({ severity: "warn", summary: "Weightloom", detail });
}

async function listSavedFile() {
  ownRefreshes++;
  try {
    await (app.reloadNodeDefs ?? app.refreshComboInNodes).call(app); // what R does, without its two messages
  } finally {
    ownRefreshes--;
  }
}

/** To the node whose panel has the focus, or else the one that is selected. Text fields keep their own paste. */
function pasteIntoRows(event) {
  if (event.target.closest?.("input, textarea, [contenteditable=true]")) return;
  const focused = app.canvas.graph?.nodes.find((node) => panels.get(node)?.content.contains(document.activeElement));
  const selected = [...(app.canvas.selectedItems ?? [])];
  const node = focused ?? (selected.length === 1 ? selected[0] : undefined);
  panels.get(node)?.editor?.paste?.(event);
}

/** %date:…% and %Node.widget%, which the host fills in for its own savers only. */
function fillInPrefix(node) {
  const widget = node.widgets?.find(({ name }) => name === "filename_prefix");
  if (widget)
    widget.serializeValue = () => window.comfyAPI?.utils?.applyTextReplacements?.(app, widget.value) ?? widget.value;
}

app.registerExtension({
  name: "weightloom",
  init() {
    const href = new URL("weightloom.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
  },
  setup() {
    watchRuns({ onChange: updateSoon, onSaved: listSavedFile, onWarning: showWarning });
    window.addEventListener("focus", askAgain); // files are changed from other windows
    window.addEventListener("paste", pasteIntoRows, true); // before the host, which would paste nodes
    window.addEventListener("litegraph:canvas", ({ detail }) => detail.subType === "after-change" && markIfNew(), true);
    api.addEventListener("graphChanged", () => hasPanels && updateSoon());
    api.addEventListener("execution_error", askAgain); // perhaps a file has gone
    api.addEventListener("reconnected", askAgain);
    api.addEventListener("weightloom.warning", ({ detail }) => showWarning(detail.text));
    setInterval(() => hasPanels && updateSoon(), LOOK_EVERY_MS);
    return Promise.all([warnOfOldHost(), warnOfUnfinishedInstall()]);
  },
  refreshComboInNodes() {
    askAgain();
    if (!ownRefreshes) forgetErrors();
  },
  afterConfigureGraph() {
    markNewNodes(flatten(app.rootGraph));
    updateSoon();
  },
  nodeCreated(node) {
    if (!hasNewNodes) queueMicrotask(markIfNew);
    hasNewNodes = true;
    if (!isOurs(node)) return;
    fillInPrefix(node);
    panels.set(node, new Panel(node, updateSoon));
    after(node, "onAdded", () => {
      hasPanels = true;
      updateSoon();
    });
  },
});
