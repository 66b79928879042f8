// Rows from pasted text: <lora:…> tags, a picture's whole text, or the rows of rgthree's Power Lora Loader, as JSON or as a copied node.

import { api } from "../../scripts/api.js";

const MAY_HAVE_TAGS = /(lora|lyco)\s*[:\uff1a]|Civitai resources:/i; // the server reads them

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

/** A promise of {rows, notices}, or nothing if the clipboard has no LoRAs and is the host's to paste. */
export function pastedRows(clipboard) {
  const text = clipboard.getData("text/plain");
  const nodes = copiedNodes(clipboard);
  const rows = powerRows(nodes || text);
  if (rows.length) return Promise.resolve({ rows, notices: [] });
  if (nodes || !MAY_HAVE_TAGS.test(text) || /^\s*\{\s*"/.test(text)) return undefined; // a workflow is JSON
  return api.fetchApi("/weightloom/tags", { method: "POST", body: text }).then((reply) => reply.json());
}
