// What the server can say of files without a run. Each question is asked once, until the files may have changed.

import { api } from "../../scripts/api.js";

const MAX_REMEMBERED = 1000;

const answers = new Map();
let generation = 0;

/** Old answers stay on show until the new ones come. */
export function askAgain() {
  generation++;
}

/** Nothing until the answer has come, and then `onAnswer` is called. */
function ask(address, onAnswer) {
  if (!answers.has(address)) answers.set(address, {});
  if (answers.size > MAX_REMEMBERED) answers.delete(answers.keys().next().value);
  const answer = answers.get(address);
  if (answer.generation !== generation) {
    answer.generation = generation;
    api
      .fetchApi(address)
      .then((response) => response.json())
      .then((value) => onAnswer((answer.value = value)))
      .catch(() => {}); // the server is away, and the host says so
  }
  return answer.value;
}

export function described(nodeClass, inputs, wiredTo, onAnswer) {
  const fields = Object.entries({ node: nodeClass, ...inputs }).filter(([, value]) => value != null);
  const query = new URLSearchParams([...fields, ...wiredTo.map((name) => ["wired_to", name])]);
  return ask(`/weightloom/describe?${query}`, onAnswer);
}

/** Why a report no longer holds, if a file of its has been replaced or deleted since, or that cannot be told. */
export function whyOutdated(report, onAnswer) {
  const names = report?.watch ? ask(`/weightloom/changed?token=${report.watch}`, onAnswer) : [];
  if (names === null) return "ComfyUI has been restarted";
  return names?.length ? `${names[0]} has been changed or removed` : false;
}
