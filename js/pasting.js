// Rows from pasted text: <lora:…> tags, or the rows of rgthree's Power Lora Loader, as JSON or as a copied node.

import { api } from "../../scripts/api.js";

const TAG = /<(?:lora|lyco):[^<>]*>/gi;

const row = (name, on, strength, clip) => ({
  name,
  on,
  strength,
  ...(clip == null || clip === strength ? {} : { strength_clip: clip }),
});

function powerRowsIn(value) {
  if (!value || typeof value !== "object") return [];
  if (typeof value.lora !== "string" || typeof value.strength !== "number") {
    return Object.values(value).flatMap(powerRowsIn);
  }
  return value.lora === "None" ? [] : [row(value.lora, value.on !== false, value.strength, value.strengthTwo)];
}

function powerRows(text) {
  const part = text.trim().replace(/,$/, "");
  for (const json of [`[${part}]`, `{${part}}`]) {
    try {
      return powerRowsIn(JSON.parse(json)); // some rows out of a list, or some fields out of an object
    } catch {}
  }
  return [];
}

/** The JSON of the nodes that the host has copied, if that is what the clipboard holds. */
function copiedNodes(clipboard) {
  const encoded = clipboard.getData("text/html").match(/data-metadata="([A-Za-z0-9+/]+=*)"/)?.[1];
  return encoded ? new TextDecoder().decode(Uint8Array.from(atob(encoded), (letter) => letter.charCodeAt(0))) : "";
}

async function rowsOfTags(tags) {
  const reply = await api.fetchApi("/weightloom/tags", { method: "POST", body: tags.join("") });
  const { rows, problems } = await reply.json();
  return { rows: rows.map(({ name, strength, strength_clip }) => row(name, true, strength, strength_clip)), problems };
}

/** A promise of {rows, problems}, or nothing if the clipboard has no LoRAs and is the host's to paste. */
export function pastedRows(clipboard) {
  const text = clipboard.getData("text/plain");
  const rows = powerRows(copiedNodes(clipboard) || text);
  if (rows.length) return Promise.resolve({ rows, problems: [] });
  const tags = text.match(TAG);
  return tags && rowsOfTags(tags);
}
