// What each run said of each node, kept with the workflow tab that it was queued from.
// The host hands a result to whichever node has that id in the tab on screen, and makes new nodes on every undo.

import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { keepRecords } from "./acted.js";
import { addressOf } from "./compare.js";
import { flatten } from "./graph.js";
import { identityOf, isOurs } from "./identity.js";
import { noteRolls, noteSeen } from "./seeds.js";
import { signatureOf } from "./signature.js";

const MAX_REMEMBERED = 300;
const STOPPED = "The run stopped before every cell was drawn.";

const outcomes = new WeakMap(); // by tab, then by identityOf a node
const submissions = new Map(); // by keyOf their workflow
let latest;
let job;
let refusals;

export const activeTab = () => app.extensionManager?.workflow?.activeWorkflow;

/** The server gives back the workflow of a job, and this finds the submission that it came from. */
function keyOf(workflow) {
  const nodes = [workflow, ...(workflow.definitions?.subgraphs ?? [])].flatMap((graph) => graph.nodes);
  const settings = nodes.map((node) => [node.id, node.mode, node.widgets_values, node.outputs?.map((o) => o.links)]);
  return JSON.stringify([workflow.id, settings.map((one) => JSON.stringify(one)).sort()]);
}

/** Note how the workflow is set, for a job that is about to be queued. */
export function submit({ isSave = false } = {}) {
  const entries = flatten(app.rootGraph);
  const ours = [...entries.values()].filter(({ node }) => isOurs(node));
  const signatures = new Map(ours.map((entry) => [entry.id, signatureOf(entries, entry)]));
  const key = keyOf(app.rootGraph.serialize());
  latest = { tab: activeTab(), graphId: app.rootGraph.id, entries, signatures, isSave };
  submissions.delete(key);
  submissions.set(key, latest);
  if (submissions.size > MAX_REMEMBERED) submissions.delete(submissions.keys().next().value);
  return latest;
}

/** Every panel makes the same call. Act once, when all the other widgets, such as seeds, have had their turn. */
function onceForAllWidgets(act) {
  let isWaiting = false;
  return () => {
    if (isWaiting) return;
    isWaiting = true;
    queueMicrotask(() => {
      isWaiting = false;
      act();
    });
  };
}

export const beforeQueued = onceForAllWidgets(submit);
export const afterQueued = onceForAllWidgets(() => latest?.tab && noteRolls(latest));

async function submissionOf(promptId) {
  const reply = await api.fetchApi(`/weightloom/workflow?${new URLSearchParams({ prompt_id: promptId })}`);
  const workflow = await reply.json();
  if (!workflow?.nodes) return null;
  const key = keyOf(workflow);
  const ofSameWorkflow = () => [...submissions.values()].findLast(({ graphId }) => graphId === workflow.id);
  if (!ofSameWorkflow() && key === keyOf(app.rootGraph.serialize())) submit(); // the page was reloaded since
  return submissions.get(key) ?? ofSameWorkflow();
}

/** A grid and a saved file are still there after a run that was refused. */
const isLasting = (outcome) => outcome?.reports?.some(({ comparison, written }) => comparison || written?.length);

function keep(submission, id, outcome) {
  if (!submission?.tab || !submission.signatures.has(id)) return;
  if (!outcomes.has(submission.tab)) outcomes.set(submission.tab, new Map());
  const ofTab = outcomes.get(submission.tab);
  const entry = submission.entries.get(id);
  const earlier = outcome.isRefusal ? (ofTab.get(identityOf(entry)) ?? []).filter(isLasting) : [];
  ofTab.set(identityOf(entry), [{ ...outcome, submission, entry, signature: submission.signatures.get(id) }, ...earlier]);
}

/** Each has {reports} or {errors}, and the node's entry and signature as it was queued. The latest is first. */
export function outcomesOf(entry) {
  const kept = outcomes.get(activeTab() ?? {})?.get(identityOf(entry)) ?? [];
  return kept.filter(({ submission }) => submission.graphId === app.rootGraph.id); // a new graph has the old tab at first
}

/** For when the user has refreshed, perhaps after mending a file. */
export function forgetErrors() {
  const ofTab = outcomes.get(activeTab() ?? {}) ?? new Map();
  for (const [identity, kept] of ofTab) {
    const staying = kept.filter((outcome) => !outcome.errors || isLasting(outcome));
    ofTab.set(identity, staying.map((outcome) => ({ ...outcome, errors: undefined })));
  }
}

const memories = new WeakMap();

/** An object for what is open in a node's panel. It stays the same through undo. */
export function memoryOf(entry) {
  const tab = activeTab() ?? app;
  if (!memories.has(tab)) memories.set(tab, {});
  return (memories.get(tab)[`${app.rootGraph.id} ${identityOf(entry)}`] ??= {});
}

/** What the server refused when queueing. No event says so. */
export function collectRefusals() {
  const now = app.extensionManager?.lastNodeErrors ?? app.lastNodeErrors;
  if (now === refusals || latest?.tab !== activeTab()) return;
  refusals = now;
  keepRefusals(latest, now);
}

export function keepRefusals(submission, nodeErrors) {
  for (const [id, { errors }] of Object.entries(nodeErrors ?? {})) {
    // The host repeats our one sentence for each input that was checked, after that input's name.
    const sentence = ({ type, message, details }) =>
      type === "custom_validation_failed" ? details.replace(/^\w+ - /, "") : `${message}: ${details}`;
    keep(submission, id, { errors: [...new Set(errors.map(sentence))], isRefusal: true });
  }
}

export function watchRuns({ onChange, onSaved, onWarning }) {
  function jobOf(id) {
    if (job?.id !== id) job = { id, comparisons: new Map(), reports: new Map(), taken: new Set() };
    return job;
  }
  async function record(promptId, id, outcome) {
    keep(await (jobOf(promptId).submission ??= submissionOf(promptId).catch(() => null)), String(id), outcome);
    onChange();
  }
  const on = (name, handle) => api.addEventListener(name, ({ detail }) => handle(detail));
  on("progress_state", ({ prompt_id, nodes }) => (jobOf(prompt_id).progress = nodes));
  on("execution_cached", ({ prompt_id, nodes }) => (jobOf(prompt_id).cached = nodes));
  async function recordFromFile(promptId, id, file) {
    jobOf(promptId).hasCachedCells = true; // whose nodes send nothing
    const reply = await fetch(addressOf(file));
    if (reply.ok) record(promptId, id, { reports: [await reply.json()] });
  }
  on("executed", ({ prompt_id, node, display_node, output }) => {
    // Each is an object if a program ran it first.
    const sent = (output?.weightloom ?? []).map((one) => (typeof one === "string" ? JSON.parse(one) : one));
    if (!sent.length) return;
    const id = display_node ?? node;
    const { comparisons, reports, cached, taken } = jobOf(prompt_id);
    for (const setting of sent.flatMap(({ took }) => took ?? [])) taken.add(setting);
    if (sent[0].report_file) return cached?.includes(node) && recordFromFile(prompt_id, id, sent[0].report_file);
    if (sent[0].comparison) {
      comparisons.set(id, sent[0]);
      return record(prompt_id, id, { reports: [sent[0]] });
    }
    if ([...comparisons.keys()].some((compare) => node.startsWith(`${compare}.`))) return; // a copy, in a cell
    if (sent.some(({ written, already_saved }) => written.length && !already_saved)) onSaved();
    // There is one for each item of a list, and for each turn of a loop.
    const all = [...(reports.get(id) ?? []), ...sent];
    reports.set(id, [...new Map(all.map((one) => [JSON.stringify({ ...one, watch: "" }), one])).values()]);
    record(prompt_id, id, { reports: reports.get(id) });
  });
  /** Say why a comparison has ended early. Its finished cells are still worth a look. */
  function stopComparisons(promptId, explain) {
    for (const [id, report] of jobOf(promptId).comparisons) {
      const { cells, drawing } = report.comparison;
      if (drawing == null) continue;
      const error = explain(id, cells[drawing].labels.join(", "));
      if (error) record(promptId, id, { reports: [report], errors: [error], failed: drawing });
      else record(promptId, id, { reports: [{ ...report, warnings: [STOPPED, ...report.warnings] }] });
    }
  }
  function stop({ prompt_id, node_id }, message) {
    if (jobOf(prompt_id).comparisons.has(node_id)) return;
    // The host blames a failure inside a loop on the loop's own node.
    const isFailed = ({ state, real_node_id }) => state === "running" && real_node_id === node_id;
    const id = Object.values(jobOf(prompt_id).progress ?? {}).findLast(isFailed)?.display_node_id ?? node_id;
    record(prompt_id, id, { errors: [message], reports: jobOf(prompt_id).reports.get(id) });
  }
  on("execution_error", (detail) => {
    const message = detail.exception_message.trim();
    stopComparisons(detail.prompt_id, (id, label) => id === detail.node_id && `It failed at ${label}. ${message}`);
    stop(detail, message);
  });
  on("execution_interrupted", (detail) => {
    stopComparisons(detail.prompt_id, () => null);
    stop(detail, "Cancelled before it finished.");
  });
  /** Another pack's node applies a stack without its ranges and block weights. */
  function warnOfLostSettings(promptId) {
    const { reports, taken, hasCachedCells } = jobOf(promptId);
    for (const [id, [first, ...others]] of hasCachedCells ? [] : reports) {
      const lost = (first.gave ?? []).filter((setting) => !taken.has(setting));
      const warning = `No Weightloom node took this stack, so nothing acted on ${lost.join("; ")}. Use Apply LoRAs.`;
      if (lost.length) record(promptId, id, { reports: [{ ...first, warnings: [...first.warnings, warning] }, ...others] });
    }
  }
  async function recordSteps(promptId) {
    const submission = await jobOf(promptId).submission; // there is one if a node of ours has reported
    if (!submission?.tab) return;
    for (const warning of new Set(await keepRecords(promptId, submission))) onWarning(warning);
    onChange();
  }
  for (const name of ["execution_success", "execution_error", "execution_interrupted"]) {
    on(name, ({ prompt_id }) => recordSteps(prompt_id).catch(() => {})); // the server is away, and the host says so
  }
  on("execution_success", ({ prompt_id }) => {
    stopComparisons(prompt_id, (_, label) => `A node held back the picture for ${label}. Leave that value out.`);
    warnOfLostSettings(prompt_id);
    jobOf(prompt_id).submission?.then((submission) => submission?.tab && !submission.isSave && noteSeen(submission));
  });
}
