// The panel at the foot of each node: what its file is, and what its last run said.

import { app } from "../../scripts/app.js";
import { recordsAfter, summaryOf } from "./acted.js";
import { choose, chosenCell } from "./choosing.js";
import { CompareEditor, gridView } from "./compare.js";
import { showEveryDigit } from "./controls.js";
import { described, whyOutdated } from "./descriptions.js";
import { allowUnmatched, flatten, takersOf, upstreamOf, wiredTo } from "./graph.js";
import { More } from "./more.js";
import { rangeOf, whyRefused } from "./range.js";
import { RegionPicture } from "./region.js";
import { LoraRows } from "./rows.js";
import { activeTab, afterQueued, beforeQueued, memoryOf, outcomesOf } from "./runs.js";
import { saveButton } from "./saving.js";
import { hasChanged } from "./signature.js";
import { element, fileView, pictureView, problemView, reportView, warn, warningView } from "./views.js";

const MIN_WIDTH = 340;
const MARGIN = 6;
const LORA_OPTIONS = ["block_weights", "depth", "allow_unmatched"];
const EDITORS = { WeightloomLoras: LoraRows, WeightloomCompare: CompareEditor, WeightloomRegion: RegionPicture };

/** Add to a callback, keeping whatever other extensions put there. */
export function after(owner, name, extra) {
  const earlier = owner[name];
  owner[name] = function (...args) {
    const result = earlier?.apply(this, args);
    extra(...args);
    return result;
  };
}

/** The host passes these on for its own widgets only. */
function passToCanvas(event) {
  if (event.type === "pointerdown" && event.button !== 1) return;
  event.preventDefault();
  event.stopPropagation();
  app.canvas.canvas.dispatchEvent(new event.constructor(event.type, event));
}

export class Panel {
  file = element("div", "weightloom-file");
  report = element("div", "weightloom-report");
  shown;

  constructor(node, onChange) {
    const isInspect = node.comfyClass === "WeightloomInspect";
    Object.assign(this, { node, onChange, isInspect, open: isInspect });
    const Editor = EDITORS[node.comfyClass];
    this.editor = Editor && new Editor(node, onChange);
    this.more = new More(node, () => this.fit?.());
    this.save = saveButton(node, onChange);
    const parts = [this.more.root, this.save?.root, this.editor?.root ?? this.file, this.report];
    this.content = element("div", "weightloom", ...parts.filter(Boolean));
    this.mount = element("div", "weightloom-mount", this.content);
    for (const name of ["wheel", "pointerdown"]) this.content.addEventListener(name, passToCanvas, { passive: false });
    this.content.addEventListener("keydown", (event) => {
      if (["Backspace", "Delete"].includes(event.key)) event.stopPropagation(); // or the host deletes the node
    });
    this.report.addEventListener("toggle", ({ target }) => (this.open = target.open), true);
    for (const widget of node.widgets ?? []) after(widget, "callback", onChange);
    this.attach();
  }

  /** Makes the node as tall as its content. */
  attach() {
    const { node, content } = this;
    const stretches = node.widgets?.some((widget) => widget.type === "customtext");
    let height = 0;
    const room = () => height + 2 * MARGIN;
    const widget = node.addDOMWidget("weightloom_panel", "weightloom", this.mount, {
      serialize: false,
      hideOnZoom: false,
      hideInPanel: true, // the side panel lists settings
      margin: MARGIN,
      getMinHeight: room,
      getMaxHeight: room,
    });
    widget.serialize = false; // the option keeps it out of the prompt, and this out of the saved workflow
    Object.assign(widget, { beforeQueued, afterQueued });
    this.fit = () => {
      node.setSize([node.size[0], Math.max(node.computeSize()[1], stretches ? node.size[1] : 0)]);
      node.setDirtyCanvas(true, true);
    };
    const observer = new ResizeObserver(() => {
      if (!content.offsetWidth || content.offsetHeight === height) return; // no width means that it is off screen
      height = content.offsetHeight;
      this.fit();
    });
    after(node, "onAdded", () => observer.observe(content));
    after(node, "onRemoved", () => observer.disconnect());
    node.setSize([Math.max(node.size[0], MIN_WIDTH), node.size[1]]);

    // If the saved height followed the content, each undo would make a new change, and never get past it.
    let savedHeight;
    after(node, "onConfigure", (data) => (savedHeight = data.size?.[1]));
    after(node, "onSerialize", (data) => {
      if (!stretches) data.size = [data.size[0], (savedHeight ??= data.size[1])];
    });
  }

  /** After an undo, the Vue renderer goes on showing the panel of the node that this one has replaced. */
  replaceLeftover() {
    if (this.mount.isConnected || this.node.graph !== app.canvas.graph) return;
    document.querySelector(`[data-node-id="${CSS.escape(this.node.id)}"] .weightloom-mount`)?.replaceWith(this.mount);
  }

  describeFile(entries, entry) {
    const files = Object.keys(entry.values).filter((name) => name.endsWith("_name"));
    const chosen = entry.values[files[0]];
    if (!chosen || chosen === "None" || files[0] === "llm_adapter_name") return undefined;
    const asked = [...files, ...("lora_name" in entry.values ? LORA_OPTIONS : [])];
    const inputs = Object.fromEntries(asked.map((name) => [name, entry.values[name]]));
    const takers = "lora_name" in entry.values ? takersOf(entries, entry) : [];
    if (allowUnmatched(takers)) inputs.allow_unmatched = true;
    const file = described(this.node.comfyClass, inputs, wiredTo(entries, entry), this.onChange);
    const refusal = whyRefused(rangeOf(entry.values), takers);
    return file && refusal ? { ...file, problems: [...file.problems, refusal] } : file;
  }

  /** Why a report no longer holds, if a file that it rests on has changed. */
  changedFile(entries, entry, submission) {
    const ofThisRun = upstreamOf(entries, entry).flatMap(outcomesOf).filter((outcome) => outcome.submission === submission);
    for (const report of ofThisRun.flatMap(({ reports }) => reports ?? [])) {
      const why = whyOutdated(report, this.onChange);
      if (why) return why;
    }
    return false;
  }

  /** `uses` has one entry, or one for each copy of the subgraph that this node is in. */
  update(entries, uses) {
    this.replaceLeftover();
    const memory = memoryOf(uses[0]);
    for (const widget of this.node.widgets) showEveryDigit(widget, widget.value);
    this.more.update(memory);
    this.save?.update(uses[0]);
    const given = (outcomesOf(uses[0])[0]?.reports ?? []).flatMap(({ gave }) => gave ?? []);
    const records = given.length ? recordsAfter(activeTab(), entries, uses[0]) : [];
    this.editor?.update(entries, uses[0], memory, records);
    const acted = given.flatMap((setting) => {
      const own = records.filter((record) => record.setting === setting && !this.editor?.shows(record));
      return own.length ? [{ name: own[0].name, ...summaryOf(own) }] : [];
    });
    const runs = uses.flatMap((entry) =>
      outcomesOf(entry).flatMap((outcome) => {
        const { reports = [], errors, failed, signature, submission } = outcome;
        const changed = hasChanged(submission.tab, signature, entries, entry) && "something has changed since this ran";
        const stale = entry.off ? `this node is ${entry.off}` : changed || this.changedFile(entries, entry, submission);
        const place = uses.length > 1 && `In ${entry.path.map(({ title, id }) => `${title} #${id}`).join(", ")}:`;
        if (!reports[0]?.comparison) return errors && stale ? [] : [{ reports, errors, stale, place }];
        // Its finished cells outlast an error.
        const grid = { id: entry.id, chosen: chosenCell(this.comparisonIn(entries, entry.id)), failed };
        return [{ reports, errors: stale ? undefined : errors, stale, place, grid }];
      }),
    );
    const inRows = this.editor?.messages?.() ?? [];
    const state = { runs, inRows, acted, file: this.describeFile(entries, uses[0]), off: uses.every(({ off }) => off) };
    if (JSON.stringify(state) !== this.shown) this.draw(state);
    this.shown = JSON.stringify(state);
  }

  comparisonIn(entries, id) {
    const compare = entries.get(id);
    const { reports, submission, entry } = outcomesOf(compare).find((outcome) => outcome.reports?.[0].comparison);
    return { entries, compare, comparison: reports[0].comparison, then: { entries: submission.entries, compare: entry } };
  }

  chooseCell(id, cell) {
    const refusal = choose(this.comparisonIn(flatten(app.rootGraph), id), cell);
    if (refusal) warn("Weightloom", refusal);
    this.onChange();
  }

  draw({ runs, inRows, acted, file = { summary: "", problems: [], warnings: [] }, off }) {
    const current = runs.filter(({ stale }) => !stale);
    const hasFailed = current.some(({ errors }) => errors);
    const said = current.flatMap(({ reports }) => reports).flatMap(({ warnings }) => warnings);
    // A run repeats what the header told us. Only what it cannot know, such as a wrong encoder, stays.
    const unsaid = {
      summary: "",
      problems: file.problems.filter((text) => !hasFailed && !said.includes(text)),
      warnings: [],
    };
    this.file.replaceChildren(...fileView(current.length ? unsaid : file));
    const cells = () => [...this.report.querySelectorAll(".weightloom-cell")];
    const focused = cells().indexOf(document.activeElement);
    this.report.replaceChildren(...runs.map((run) => this.runView(run, inRows)));
    cells()[focused]?.focus({ preventScroll: true });
    for (const { name, text, warnings } of acted) {
      this.report.append(element("p", "weightloom-label", `Last time, ${name} ${text}.`), ...warnings.map(warningView));
    }
    this.content.classList.toggle("weightloom-off", off);
  }

  runView({ reports, errors = [], stale, place, grid }, inRows) {
    const labels = [place, stale && `Out of date: ${stale}.`].filter(Boolean);
    const said = new Set(inRows); // the items of a list often have the same warning
    const isNew = (text) => !said.has(text) && said.add(text);
    const body = errors.filter(isNew).map(problemView);
    const isOpen = this.open && !stale && reports.length === 1;
    for (const report of reports) {
      body.push(...reportView({ ...report, warnings: report.warnings.filter(isNew) }, isOpen, this.isInspect));
      const isOfAFile = this.save || this.node.comfyClass === "WeightloomModelCard";
      if (isOfAFile && report.thumbnail) body.push(element("div", "weightloom-thumbnail", pictureView(report.thumbnail)));
      if (grid) body.push(...gridView(report.comparison, grid, (cell) => this.chooseCell(grid.id, cell)));
    }
    return element(
      "div",
      "weightloom-run",
      ...labels.map((text) => element("p", "weightloom-label", text)),
      element("div", stale ? "weightloom-outcome weightloom-stale" : "weightloom-outcome", ...body),
    );
  }
}
