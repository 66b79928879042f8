// One row of the LoRAs node. It is built once and then only filled in, so that typing in it is never interrupted.

import { api } from "../../scripts/api.js";
import { summaryOf } from "./acted.js";
import { BlockBars, fill, strengthInput, textInput } from "./controls.js";
import { folderOf, pickLora, shortName } from "./picker.js";
import { isSameRange, rangeEditor, rangeOf, rangeProblem, rangeView } from "./range.js";
import { button, element, problemView, warningView } from "./views.js";

const FITS = new Map([
  [true, ["weightloom-fits", "fits"]],
  [false, ["weightloom-misfit", "will not load"]],
]);

const field = (label, input) => element("label", "weightloom-field", element("span", "", label), input);

const isSameFile = (one, other) => one?.replaceAll("\\", "/") === other.replaceAll("\\", "/");

const chip = (text, onClick) => button("weightloom-chip", `Use ${text}`, () => onClick(text), text);

export class Row {
  picture = element("span", "weightloom-picture");
  name = element("span", "weightloom-name");
  facts = element("span", "weightloom-facts");
  problems = element("div", "weightloom-problems");
  barsHint = element("p", "weightloom-label");
  about = element("div", "weightloom-about");
  alternatives = element("div", "weightloom-chips");
  shown;

  /** `data` is the row as it stands in the JSON. A field at its default is left out. */
  constructor(data, { save, remove, depths, onFold }) {
    this.data = data;
    const set = (key, value) => {
      if (value == null) delete data[key];
      else data[key] = value;
      save();
    };
    const strength = () => Number(data.strength ?? 1);
    const clip = data.strength_clip == null ? null : Number(data.strength_clip);
    this.setBlocks = (text) => set("block_weights", (this.blocks.value = text).trim() || null);

    this.grip = button("weightloom-grip", "Move: drag, or use the arrow keys", () => {}, "⋮⋮");
    this.toggle = button("weightloom-switch", "On or off", () => set("on", data.on === false));
    this.toggle.role = "switch";
    this.setTriggers = (text) => set("trigger_words", text === this.ownTriggers ? null : text);
    this.setName = (name) => set("name", name);
    const choose = (name) => {
      if (![data.name, this.description?.lora?.file].some((own) => isSameFile(own, name))) {
        delete data.trigger_words; // they were the other LoRA's
      }
      set("name", name);
    };
    const pick = () => pickLora(choice, data.name, choose);
    const choice = button("weightloom-choice", "Choose another LoRA", pick, this.name, this.facts);
    this.fold = button("weightloom-fold", "More settings", () => (this.unfold(this.more.hidden), onFold()), "›");
    const head = [this.grip, this.toggle, this.picture, choice];
    head.push(strengthInput("Strength", strength(), (value) => set("strength", value)));
    // The second click of a double click lands on the next row.
    head.push(this.fold, button("weightloom-remove", "Remove", ({ detail }) => detail > 1 || remove(), "×"));

    this.blocks = textInput("Block weights", data.block_weights ?? "", "such as 0-9=0.5, 20-27=0", this.setBlocks);
    this.bars = new BlockBars(this.blocks, this.setBlocks);
    this.bars.root.hidden = true;
    this.triggers = textInput("Trigger words", "", "none", this.setTriggers);
    const choices = new Set([...depths, String(data.depth ?? "auto")]);
    const depth = element("select", "", ...[...choices].map((value) => new Option(value)));
    depth.value = data.depth ?? "auto";
    depth.title = "How many blocks the Anima that it was trained on had";
    depth.addEventListener("change", () => set("depth", depth.value === "auto" ? null : Number(depth.value)));
    const lenient = Object.assign(element("input", ""), { type: "checkbox", checked: data.allow_unmatched });
    lenient.title = "Use the LoRA even if some of its layers have no place in the model";
    lenient.addEventListener("change", () => set("allow_unmatched", lenient.checked || null));
    this.more = element(
      "div",
      "weightloom-more",
      this.about,
      field(
        "CLIP strength",
        strengthInput("CLIP strength", clip, (value) => set("strength_clip", value), strength),
      ),
      element("div", "weightloom-field", element("span", "", "Range"), rangeEditor(data, save)),
      field("Trigger words", this.triggers),
      this.alternatives,
      field("Block weights", this.blocks),
      this.bars.root,
      this.barsHint,
      field("Depth", depth),
      field("Allow unmatched", lenient),
    );
    this.root = element("div", "weightloom-row", element("div", "weightloom-head", ...head), this.problems, this.more);
    this.unfold(false);
  }

  unfold(open) {
    this.more.hidden = !open;
    this.fold.ariaExpanded = String(open);
  }

  /** Whether a record of a sampler's is of this row's LoRA and range. */
  owns(record) {
    const isItsFile = [this.data.name, this.description?.lora?.file].some((own) => isSameFile(own, record.name));
    return isItsFile && isSameRange(this.data, record);
  }

  /** `description` is the server's, or nothing while that is on its way. */
  update(description, { isRepeat, refusal, records }) {
    const { data } = this;
    const isFresh = Boolean(description);
    if (!description && this.describedName === data.name) description = this.description; // no flicker
    Object.assign(this, { description, describedName: data.name });
    const acted = summaryOf(records.filter((record) => this.owns(record)));
    const state = JSON.stringify([data, description, isFresh, isRepeat, refusal, acted]);
    if (state === this.shown) return;
    this.shown = state;

    const { summary = "", candidates = [], lora } = description ?? {};
    const problems = [...(description?.problems ?? []), refusal].filter(Boolean);
    const repeated = `${data.name} is on twice, so its strengths add up. Remove one, unless you mean that.`;
    const warnings = [...(description?.warnings ?? []), ...(isRepeat ? [repeated] : []), ...acted.warnings];
    const on = data.on !== false;
    this.toggle.ariaChecked = String(on);
    this.root.classList.toggle("weightloom-row-off", !on);
    this.name.replaceChildren(shortName(data.name), element("small", "", folderOf(data.name)));
    this.name.title = data.name;
    this.ownTriggers = lora?.trigger_words ?? "";
    const triggers = data.trigger_words ?? this.ownTriggers;
    fill(this.triggers, triggers);

    const others = lora?.alternatives.length ? [this.ownTriggers, ...lora.alternatives] : [];
    const offered = others.filter((text) => text !== triggers);
    this.alternatives.replaceChildren(...offered.map((text) => chip(text, this.setTriggers)));

    const fit = FITS.get(problems.length ? false : lora?.fits);
    const facts = [lora && (lora.made_for ?? "Unknown model"), fit && element("b", ...fit), rangeView(rangeOf(data))];
    facts.push(data.strength_clip != null && `CLIP ${data.strength_clip}`);
    facts.push(data.block_weights && "block weights", offered.length && `${offered.length + 1} sets of words`);
    facts.push(triggers && element("q", "", triggers));
    this.facts.replaceChildren(...facts.filter(Boolean).flatMap((fact, index) => (index ? [" · ", fact] : [fact])));
    this.facts.title = this.facts.textContent;
    const errors = [...problems, rangeProblem(rangeOf(data))].filter(Boolean);
    const remarks = [...errors.map(problemView), ...warnings.map(warningView)];
    if (acted.text) remarks.push(element("p", "weightloom-label", `Last time it ${acted.text}.`));
    if (lora?.found) remarks.push(element("p", "weightloom-label", lora.found));
    remarks.push(element("div", "weightloom-chips", ...candidates.map((name) => chip(name, this.setName))));
    this.problems.replaceChildren(...(on ? remarks : []));

    const address =
      lora?.picture && `/weightloom/preview?${new URLSearchParams({ name: lora.file, at: lora.picture })}`;
    const pictures = () => (address ? [Object.assign(new Image(), { src: api.apiURL(address), alt: "" })] : []);
    if (address !== this.address) this.picture.replaceChildren(...pictures());
    this.address = address;
    const lines = [summary, !this.ownTriggers && lora?.common_tags].filter(Boolean);
    this.about.replaceChildren(...pictures(), element("div", "", ...lines.map((text) => element("p", "", text))));

    if (!isFresh) return;
    const hasBars = Boolean(lora?.bars?.values.length);
    if (hasBars) this.bars.show(lora.bars, (data.block_weights ?? "").trim());
    this.bars.root.hidden = !hasBars;
    this.barsHint.textContent = lora?.bars && !hasBars ? "Connect a model to draw block weights as bars." : "";
  }
}
