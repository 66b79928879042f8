// Inputs that can be dragged. Each calls `onChange` once, when the gesture ends, so that it is one step to undo.

import { app } from "../../scripts/app.js";
import { decimalsOf, readShare, withoutNoise } from "./numbers.js";
import { element, warn } from "./views.js";

const DRAG_STARTS_AT = 3;
const STRENGTH_PER_PIXEL = 0.01;
const STEP = 0.05;
const MAX_STRENGTH = 100;
const LABEL_EVERY = 5;
export const KEY_DIRECTIONS = { ArrowUp: 1, ArrowDown: -1 };

/** The host shows and rounds a number to its widget's decimals, so give it as many as the value has. */
export function showEveryDigit({ options }, value) {
  if (typeof value !== "number" || !(options?.precision > 0)) return;
  const decimals = decimalsOf(withoutNoise(value));
  if (decimals <= options.precision) return;
  options.precision = decimals;
  if (options.round) options.round = 10 ** -decimals;
}

/** Give some widgets new values, as one step to undo. `changes` has pairs of a widget and its value. */
export function setWidgets(changes) {
  app.canvas.emitBeforeChange();
  for (const [widget, value] of changes) {
    showEveryDigit(widget, value);
    widget.value = value;
  }
  app.canvas.emitAfterChange();
  app.canvas.setDirty(true, true);
}

const beingTypedIn = new WeakSet();

/** Show a text in a field, unless that has typing in it that has not been taken yet. */
export function fill(field, text) {
  if (!beingTypedIn.has(field) && field.value !== text) field.value = text;
}

/** Ctrl+S and Ctrl+Enter reach the host from a field, and must find what has been typed. Ctrl+Z does not reach it. */
export function watchTyping(field) {
  field.addEventListener("input", () => beingTypedIn.add(field));
  for (const name of ["change", "blur"]) field.addEventListener(name, () => beingTypedIn.delete(field));
  field.addEventListener("keydown", (event) => {
    if (!event.ctrlKey && !event.metaKey) return;
    const key = event.key.toLowerCase();
    if (["s", "enter"].includes(key)) field.blur();
    if (["z", "y"].includes(key) && !beingTypedIn.has(field)) {
      event.preventDefault();
      app.extensionManager.command.execute(key === "y" || event.shiftKey ? "Comfy.Redo" : "Comfy.Undo");
    }
  });
}

/** `start` gets the first event and returns {move, end}, or nothing to leave this one alone. */
export function onDrag(target, start) {
  target.addEventListener("pointerdown", (first) => {
    if (first.button !== 0) return;
    const typedIn = document.activeElement;
    if (typedIn !== target && typedIn?.matches("input, textarea")) typedIn.blur(); // its typing is a step of its own
    const gesture = start(first);
    if (!gesture) return;
    first.preventDefault();
    const over = new AbortController();
    const options = { capture: true, signal: over.signal };
    window.addEventListener("pointermove", gesture.move, options);
    for (const name of ["pointerup", "pointercancel"]) {
      window.addEventListener(name, () => (over.abort(), gesture.end()), options);
    }
  });
}

export function textInput(label, value, placeholder, onChange) {
  const input = Object.assign(element("input", ""), { value, placeholder, ariaLabel: label, spellcheck: false });
  input.addEventListener("change", () => onChange(input.value));
  input.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && !event.isComposing) input.blur();
  });
  watchTyping(input);
  return input;
}

/** With a `fallback` it may be empty, which gives null. */
export function strengthInput(label, value, onChange, fallback) {
  const text = (number) =>
    number == null ? "" : Number(number.toFixed(2)) === number ? number.toFixed(2) : String(number);
  function set(number) {
    value = number == null ? null : withoutNoise(Math.max(-MAX_STRENGTH, Math.min(MAX_STRENGTH, number)));
    input.value = text(value);
  }
  const input = textInput(label, text(value), fallback ? "same" : "", (typed) => {
    const number = readShare(typed);
    if (!Number.isFinite(number) && typed.trim()) warn(`${label} is as it was`, "Type a number, such as 0.33 or 33%.");
    set(Number.isFinite(number) ? number : fallback && !typed.trim() ? null : value);
    onChange(value);
  });
  Object.assign(input, { className: "weightloom-strength", inputMode: "decimal", title: `${label}: drag or type` });
  input.addEventListener("keydown", (event) => {
    if (!KEY_DIRECTIONS[event.key]) return;
    event.preventDefault();
    const typed = readShare(input.value);
    set((Number.isFinite(typed) ? typed : (value ?? fallback())) + STEP * KEY_DIRECTIONS[event.key]);
    beingTypedIn.delete(input);
    onChange(value);
  });
  onDrag(input, (first) => {
    if (document.activeElement === input) return null; // it is being typed in
    const from = value ?? fallback();
    let moved = false;
    return {
      move({ clientX }) {
        moved ||= Math.abs(clientX - first.clientX) > DRAG_STARTS_AT;
        if (moved) set(from + Math.round(clientX - first.clientX) * STRENGTH_PER_PIXEL);
      },
      end: () => (moved ? onChange(value) : (input.focus(), input.select())),
    };
  });
  return input;
}

/** Parts such as 0-3=0.5, for a weight for each block. A block that has none is left out. */
function asRanges(values) {
  const ranges = [];
  values.forEach((value, block) => {
    if (value == null) return;
    const last = ranges.at(-1);
    if (last?.value === value && last.to === block - 1) last.to = block;
    else ranges.push({ from: block, to: block, value });
  });
  return ranges.map(({ from, to, value }) => `${from}${to > from ? `-${to}` : ""}=${value}`);
}

/** The shortest text for these bars, after the parts of the old text that must stay as they are. */
function asText({ last, unnamed, before }) {
  // A part before the ranges may have changed a block, so there a bar at the usual height still says something.
  const needsSaying = (value) => value !== unnamed || before.length > (unnamed === 1 ? 0 : 1);
  return [...before, ...asRanges(last.map((value) => (needsSaying(value) ? value : null)))].join(", ");
}

/** The parts of some block weights, in a form that more parts can follow. A bare list of numbers is not one. */
export function namedParts(text, blocks) {
  const plain = text.normalize("NFKC").replace(/#.*|^\s*lbw=/g, "");
  const isBare = !/[=:]/.test(plain);
  const parts = plain.split(isBare ? /[,;\s[\]()]+/ : /[,;\n]/).map((part) => part.trim());
  const filled = parts.filter(Boolean);
  if (isBare && text.includes("lbw=") && filled.length === blocks + 1) filled.shift(); // the text encoder's
  return filled.map((part, block) => (isBare ? `${block}=${part}` : part));
}

/** One bar a block. Dragging across them draws the weights, and writes them into the text of `field`. */
export class BlockBars {
  root = element("div", "weightloom-bars weightloom-block-bars");

  constructor(field, onChange) {
    onDrag(this.root, (first) => {
      const stroke = [];
      let previous;
      const move = ({ clientX, clientY }) => {
        const box = this.root.getBoundingClientRect();
        const count = this.bars.values.length;
        const block = Math.max(0, Math.min(count - 1, Math.floor((count * (clientX - box.left)) / box.width)));
        const up = Math.max(0, Math.min(1, (box.bottom - clientY) / box.height));
        previous ??= block;
        for (let one = Math.min(block, previous); one <= Math.max(block, previous); one++) {
          stroke[one] = withoutNoise(Math.round((this.low + up * (this.high - this.low)) / STEP) * STEP);
          this.bars.values[one] = this.bars.last[one] = stroke[one];
          this.showBar(one);
        }
        previous = block;
      };
      const end = () => {
        this.isDrawing = false;
        // Until the server has read new text, the bars do not know it, and a stroke can only be added to its end.
        if (field.value.trim() === this.text) onChange((this.text = asText(this.bars)));
        else onChange([...namedParts(field.value, this.bars.values.length), ...asRanges(stroke)].join(", "));
      };
      this.isDrawing = true;
      move(first);
      return { move, end };
    });
  }

  heightOf(value) {
    return `${(100 * (value - this.low)) / (this.high - this.low)}%`;
  }

  showBar(block) {
    const value = this.bars.values[block] ?? this.bars.unnamed;
    this.root.children[block].firstChild.style.height = this.heightOf(value);
    this.root.children[block].title = `Block ${block}: ${value}`;
  }

  /** `bars` is the server's reading of `text`. */
  show(bars, text) {
    if (this.isDrawing) return;
    Object.assign(this, { bars: structuredClone(bars), text });
    const all = bars.values.map((value) => value ?? bars.unnamed);
    [this.low, this.high] = [Math.min(0, ...all), Math.max(1.5, ...all)];
    const columns = all.map((_, block) => {
      const label = block % LABEL_EVERY ? [] : [element("span", "", String(block))];
      return element("div", "weightloom-column", element("i", "weightloom-change"), ...label);
    });
    const asTrained = element("hr", "");
    asTrained.style.bottom = this.heightOf(1);
    this.root.replaceChildren(...columns, asTrained);
    all.forEach((_, block) => this.showBar(block));
  }
}
