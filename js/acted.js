// In which steps each LoRA with a range has acted. It is kept by how each sampler was set, so that it holds while
// the host has that sampler's result in its cache.

import { api } from "../../scripts/api.js";
import { upstreamOf } from "./graph.js";
import { followed } from "./identity.js";
import { signatureOf } from "./signature.js";

const MAX_REMEMBERED = 100;
const SEED = /seed$/;

const byTab = new WeakMap(); // then by keyOf a sampler, the newest last

/** A seed moves on after each run, and does not change the steps. */
function keyOf(entries, sampler) {
  return JSON.stringify(signatureOf(entries, sampler), (name, value) => (SEED.test(name) ? undefined : value));
}

/** The records of the samplers that an entry leads to: for each, of how it is set now, or else of its last run. */
export function recordsAfter(tab, entries, entry) {
  const kept = byTab.get(tab ?? {}) ?? new Map();
  const latest = new Map([...kept.values()].map((records) => [followed(entries, records[0].sampler), records]));
  return [...latest]
    .filter(([sampler]) => sampler && upstreamOf(entries, sampler).includes(entry))
    .flatMap(([sampler, records]) => kept.get(keyOf(entries, sampler)) ?? records);
}

/** Keep what a finished job's samplers did. Returns the warnings of the LoRAs that acted in no sampler at all. */
export async function keepRecords(promptId, { tab, entries }) {
  const reply = await api.fetchApi(`/weightloom/steps?${new URLSearchParams({ prompt_id: promptId })}`);
  const records = await reply.json();
  if (!byTab.has(tab)) byTab.set(tab, new Map());
  const kept = byTab.get(tab);
  for (const id of new Set(records.map(({ node }) => node))) {
    if (!entries.has(id)) continue;
    const key = keyOf(entries, entries.get(id));
    kept.delete(key);
    kept.set(key, records.filter(({ node }) => node === id).map((record) => ({ ...record, sampler: entries.get(id) })));
    if (kept.size > MAX_REMEMBERED) kept.delete(kept.keys().next().value);
  }
  const samplers = new Set([...kept.values()].flatMap(([{ sampler }]) => followed(entries, sampler) ?? []));
  const all = [...samplers].flatMap((sampler) => kept.get(keyOf(entries, sampler)) ?? []); // the cached ones too
  return records.flatMap(({ setting }) => summaryOf(all.filter((record) => record.setting === setting)).warnings);
}

/** What to say of one LoRA's records. Sitting out a second pass is no fault, if it acted in the first. */
export function summaryOf(records) {
  if (!records.length) return { text: "", warnings: [] };
  const distinct = (field) => [...new Set(records.map((record) => record[field]))].filter(Boolean);
  const hasActed = records.some(({ steps }) => steps.length);
  return { text: `acted in ${distinct("text").join(", and in ")}`, warnings: hasActed ? [] : distinct("warning").slice(0, 1) };
}
