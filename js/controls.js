// Inputs that can be dragged. Each calls `onChange` once, when the gesture ends, so that it is one step to undo.

import { element } from "./views.js";

const DRAG_STARTS_AT = 3;
const STRENGTH_PER_PIXEL = 0.01;
const STEP = 0.05;
const MAX_STRENGTH = 100;
const LABEL_EVERY = 5;
export const KEY_DIRECTIONS = { ArrowUp: 1, ArrowDown: -1 };

const tidy = (value) => Number(value.toFixed(4));

/** `start` gets the first event and returns {move, end}, or nothing to leave this one alone. */
export function onDrag(target, start) {
  target.addEventListener("pointerdown", (first) => {
    const gesture = first.button === 0 && start(first);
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
  return input;
}

/** With a `fallback` it may be empty, which gives null. */
export function strengthInput(label, value, onChange, fallback) {
  const text = (number) =>
    number == null ? "" : Number(number.toFixed(2)) === number ? number.toFixed(2) : String(number);
  function set(number) {
    value = number == null ? null : tidy(Math.max(-MAX_STRENGTH, Math.min(MAX_STRENGTH, number)));
    input.value = text(value);
  }
  const input = textInput(label, text(value), fallback ? "same" : "", (typed) => {
    const number = Number.parseFloat(
      typed
        .normalize("NFKC")
        .replace(",", ".")
        .replace(/[\u2010-\u2014\u2212]/, "-"),
    );
    set(Number.isFinite(number) ? number : fallback && !typed.trim() ? null : value);
    onChange(value);
  });
  Object.assign(input, { className: "weightloom-strength", inputMode: "decimal", title: `${label}: drag or type` });
  input.addEventListener("keydown", (event) => {
    if (!KEY_DIRECTIONS[event.key]) return;
    event.preventDefault();
    set((value ?? fallback()) + STEP * KEY_DIRECTIONS[event.key]);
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

/** The shortest text for these bars, between the parts of the old text that name no block. */
function asText({ values, unnamed, before, after }) {
  const ranges = [];
  // A part before the ranges may have changed a block, so there a bar at the usual height still says something.
  const needsSaying = (value) => value != null && (value !== unnamed || before.length > (unnamed === 1 ? 0 : 1));
  values.forEach((value, block) => {
    if (!needsSaying(value)) return;
    const last = ranges.at(-1);
    if (last?.value === value && last.to === block - 1) last.to = block;
    else ranges.push({ from: block, to: block, value });
  });
  const parts = ranges.map(({ from, to, value }) => `${from}${to > from ? `-${to}` : ""}=${value}`);
  return [...before, ...parts, ...after].join(", ");
}

/** One bar a block. Dragging across them draws the weights. */
export function blockBars(bars, onChange) {
  const values = [...bars.values];
  const valueOf = (block) => values[block] ?? bars.unnamed;
  const all = values.map((_, block) => valueOf(block));
  const [low, high] = [Math.min(0, ...all), Math.max(1.5, ...all)];
  const height = (value) => `${(100 * (value - low)) / (high - low)}%`;
  const columns = values.map((_, block) => {
    const label = block % LABEL_EVERY ? [] : [element("span", "", String(block))];
    return element("div", "weightloom-column", element("i", "weightloom-change"), ...label);
  });
  function show(block) {
    columns[block].firstChild.style.height = height(valueOf(block));
    columns[block].title = `Block ${block}: ${valueOf(block)}`;
  }
  values.forEach((_, block) => show(block));
  const asTrained = element("hr", "");
  asTrained.style.bottom = height(1);
  const root = element("div", "weightloom-bars weightloom-block-bars", ...columns, asTrained);
  onDrag(root, (first) => {
    let previous;
    function move({ clientX, clientY }) {
      const box = root.getBoundingClientRect();
      const across = Math.floor((values.length * (clientX - box.left)) / box.width);
      const block = Math.max(0, Math.min(values.length - 1, across));
      const up = Math.max(0, Math.min(1, (box.bottom - clientY) / box.height));
      previous ??= block;
      for (let one = Math.min(block, previous); one <= Math.max(block, previous); one++) {
        values[one] = tidy(Math.round((low + up * (high - low)) / STEP) * STEP);
        show(one);
      }
      previous = block;
    }
    move(first);
    return { move, end: () => onChange(asText({ ...bars, values })) };
  });
  return root;
}
