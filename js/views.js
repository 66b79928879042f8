// Everything here is built from elements and text nodes, so nothing in a file can become markup.

import { app } from "../../scripts/app.js";

const MAX_LABELS = 6;
const CARD_NOTE = /^(Title|Author|Trigger words): /;

export function element(tag, className, ...children) {
  const result = document.createElement(tag);
  result.className = className;
  result.append(...children);
  return result;
}

export function button(className, label, onClick, ...children) {
  const result = element("button", className, ...children);
  Object.assign(result, { type: "button", title: label, ariaLabel: label });
  result.addEventListener("click", onClick);
  return result;
}

/** A message in the corner of the page, which goes by itself. */
export const warn = (summary, detail) => app.extensionManager?.toast?.add({ severity: "warn", summary, detail, life: 8000 });

export const pictureView = (src) => Object.assign(new Image(), { src, alt: "" });

const percent = (value) => `${(100 * value).toFixed(value < 0.1 ? 2 : 1)}%`;
export const warningView = (text) => element("p", "weightloom-warning", text);

export const problemView = (text) => element("p", "weightloom-problem", text);

export function fileView({ summary, problems, warnings }) {
  const facts = summary ? [element("p", "weightloom-summary", summary)] : [];
  return [...facts, ...problems.map(problemView), ...warnings.map(warningView)];
}

/** With `leadsWithCard`, the file's picture, title and problems come before all else. */
export function reportView({ summary, warnings, notes, charts, thumbnail }, open, leadsWithCard) {
  const lead = leadsWithCard ? notes.filter((text) => CARD_NOTE.test(text)) : [];
  const lines = (texts) => texts.map((text) => element("p", "", text));
  const body = [...charts.map(chartView), ...lines(notes.filter((text) => !lead.includes(text)))];
  if (!body.length) return [element("p", "weightloom-summary", summary), ...warnings.map(warningView)];
  const details = element("details", "", element("summary", "weightloom-summary", summary));
  details.append(element("div", "weightloom-body", ...body));
  details.open = open;
  // Warnings stay outside the fold, where they cannot be missed.
  if (!leadsWithCard) return [details, ...warnings.map(warningView)];
  const picture = thumbnail ? [pictureView(thumbnail)] : [];
  const card = element("div", "weightloom-about weightloom-card", ...picture, element("div", "", ...lines(lead)));
  return [...(lead.length || thumbnail ? [card] : []), ...warnings.map(warningView), details];
}

function chartView(chart) {
  const series = ["change", "noise"].filter((name) => chart[name].length);
  const top = Math.max(1e-9, ...chart.change, ...chart.noise);
  const step = Math.ceil(chart.blocks.length / MAX_LABELS);
  const columns = chart.blocks.map((block, index) => {
    const bars = series.map((name) => {
      const bar = element("i", `weightloom-${name}`);
      bar.style.height = `${(100 * chart[name][index]) / top}%`;
      return bar;
    });
    const numbered = /^\d+$/.test(block);
    const column = element("div", numbered ? "weightloom-column" : "weightloom-column weightloom-group", ...bars);
    column.title = `${block}: ${series.map((name) => `${name} ${percent(chart[name][index])}`).join(", ")}`;
    if (!numbered || index % step === 0) column.append(element("span", "", numbered ? block : initials(block)));
    return column;
  });
  const legend = series.map((name) => element("span", "", element("i", `weightloom-${name}`), name));
  return element(
    "figure",
    "weightloom-chart",
    element("figcaption", "", `${chart.title}, by block`),
    element("div", "weightloom-bars", ...columns),
    element("div", "weightloom-legend", ...legend, element("span", "", `tallest ${percent(top)}`)),
  );
}

/** A group's name is too long for one column; the whole of it is in the tooltip. */
const initials = (group) =>
  group
    .split("_")
    .map((word) => word[0].toUpperCase())
    .join("");
