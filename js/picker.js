// Choose a LoRA, or anything else from a list: by folder, or by typing any words of its path.

import { api } from "../../scripts/api.js";
import { button, element } from "./views.js";

const MAX_SHOWN = 200;
const EDGE = 8;
const NAMED_BY_THEIR_FOLDERS = ["adapter_model", "pytorch_lora_weights"];

const partsOf = (name) => name.split(/[\\/]/);
const plain = (text) => text.normalize("NFKC").toLowerCase().replaceAll("\\", "/");
export const shortName = (name) =>
  partsOf(name)
    .at(-1)
    .replace(/\.[a-z]\w*$/i, "");
export const folderOf = (name) => partsOf(name).slice(0, -1).join("/");

/** What to call each row of a list: its file, with its folder or its number if that does not tell. As the server does. */
export function rowNames(rows) {
  const parts = rows.map(({ name }) => {
    const all = [...partsOf(name).slice(0, -1), shortName(name)];
    return all.length > 1 && NAMED_BY_THEIR_FOLDERS.includes(all.at(-1)) ? all.slice(0, -1) : all;
  });
  const isShared = (texts, text) => texts.indexOf(text) !== texts.lastIndexOf(text);
  const short = parts.map((all) => all.at(-1));
  const names = short.map((name, row) => (isShared(short, name) ? parts[row].join("/") : name));
  return names.map((name, row) => (isShared(names, name) ? `${name} (row ${row + 1})` : name));
}

/** What to offer: each has a label, and either a name or a folder to go to. */
function choicesFor(names, folder, typed) {
  const words = plain(typed).split(/\s+/).filter(Boolean);
  const file = (name) => ({ label: shortName(name), name, detail: words.length ? folderOf(name) : "" });
  if (words.length) return names.filter((name) => words.every((word) => plain(name).includes(word))).map(file);
  const inside = names.filter((name) => folder.every((part, depth) => partsOf(name)[depth] === part));
  const counts = new Map();
  for (const parts of inside.map(partsOf).filter((parts) => parts.length > folder.length + 1)) {
    counts.set(parts[folder.length], 1 + (counts.get(parts[folder.length]) ?? 0));
  }
  return [
    ...(folder.length ? [{ label: `‹ ${folder.join("/")}`, folder: folder.slice(0, -1), detail: "back" }] : []),
    ...[...counts].map(([part, count]) => ({ label: `${part}/`, folder: [...folder, part], detail: String(count) })),
    ...inside.filter((name) => partsOf(name).length === folder.length + 1).map(file),
  ];
}

export const loraNames = async () => (await api.fetchApi("/weightloom/loras")).json();

export function pickLora(anchor, current, onPick, onPaste) {
  const words = {
    search: "Search your LoRAs",
    noMatch: "No LoRA has those words.",
    empty: "Put your LoRAs in models/loras.",
  };
  return pickFrom(anchor, loraNames, words, current, onPick, onPaste);
}

/** `onPaste` may take what is pasted into the search, and returns true if it has. */
export async function pickFrom(anchor, getNames, words, current, onPick, onPaste) {
  const search = Object.assign(element("input", ""), { placeholder: words.search, ariaLabel: words.search });
  const list = element("div", "weightloom-choices");
  const popup = element("div", "weightloom-picker", search, list);
  const closed = new AbortController();
  let names = null;
  let folder = [];
  let active = 0;

  function close() {
    closed.abort();
    if (popup.contains(document.activeElement)) anchor.focus({ preventScroll: true });
    popup.remove();
  }
  function choose(choice) {
    if (choice.name) {
      close();
      return onPick(choice.name);
    }
    folder = choice.folder;
    draw();
    search.focus();
  }
  function activate(index) {
    const buttons = [...list.querySelectorAll("button")];
    active = Math.max(0, Math.min(buttons.length - 1, index));
    buttons.forEach((one, position) => one.classList.toggle("weightloom-active", position === active));
    buttons[active]?.scrollIntoView({ block: "nearest" });
  }
  function draw() {
    if (!names) return;
    const choices = choicesFor(names, folder, search.value);
    const shown = choices.slice(0, MAX_SHOWN).map((choice) => {
      const parts = [element("span", "", choice.label), element("small", "", choice.detail)];
      return button(
        choice.folder ? "weightloom-folder" : "",
        choice.name ?? choice.label,
        () => choose(choice),
        ...parts,
      );
    });
    const more = choices.length > MAX_SHOWN && `${choices.length - MAX_SHOWN} more. Type to narrow them down.`;
    const none = !choices.length && (names.length ? words.noMatch : words.empty);
    list.replaceChildren(...shown, ...[more, none].filter(Boolean).map((text) => element("p", "", text)));
    activate(choices.findIndex(({ name }) => name === current));
  }

  const keys = {
    ArrowDown: () => activate(active + 1),
    ArrowUp: () => activate(active - 1),
    Enter: () => list.querySelector(".weightloom-active")?.click(),
    Escape: close,
  };
  popup.addEventListener("keydown", (event) => {
    event.stopPropagation();
    if (event.isComposing || !keys[event.key]) return;
    event.preventDefault();
    keys[event.key]();
  });
  search.addEventListener("input", draw);
  search.addEventListener("paste", (event) => onPaste?.(event) && close());
  for (const name of ["pointerdown", "wheel"]) {
    window.addEventListener(name, ({ target }) => popup.contains(target) || close(), {
      capture: true,
      signal: closed.signal,
    });
  }

  document.body.append(popup);
  const { left, bottom } = anchor.getBoundingClientRect();
  popup.style.left = `${Math.max(EDGE, Math.min(left, innerWidth - popup.offsetWidth - EDGE))}px`;
  popup.style.top = `${Math.max(EDGE, Math.min(bottom, innerHeight - popup.offsetHeight - EDGE))}px`;
  search.focus();
  try {
    names = await getNames();
  } catch {
    return list.append(element("p", "", "ComfyUI does not answer. Start it, and try again."));
  }
  if (names.includes(current)) folder = partsOf(current).slice(0, -1);
  draw();
}
