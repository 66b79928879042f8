// Numbers as people type them. Every number that is typed into a panel is read here.

export const MAX_CELLS = 100;
const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const RANGE = /^(\S+) +to +(\S+)(?: +in +(\d+)(?: +steps?)?)?$/i;
const ONE_COMMA = /^[-+]?\d+,\d+$/;
const USUAL_STEPS = 5;
const HINT = "Type numbers such as 0, 0.5, 1, or a range such as 0 to 1 in 5 steps.";

const plain = (text) =>
  text
    .normalize("NFKC")
    .replace(/[\u2010-\u2014\u2212]/g, "-")
    .replaceAll("\u3001", ",")
    .trim();

/** One number, which may have a decimal comma. NaN for anything else. */
export function readNumber(text) {
  const withPoint = plain(text).replace(",", ".");
  return NUMBER.test(withPoint) ? Number(withPoint) : Number.NaN;
}

/** The same, or a percentage: 33% is 0.33. */
export const readShare = (text) => (plain(text).endsWith("%") ? readNumber(plain(text).slice(0, -1)) / 100 : readNumber(text));

/** Drop the noise that adding binary fractions leaves in the last digits. */
export const withoutNoise = (value) => (Number.isInteger(value) ? value : Number(value.toPrecision(14)));

/** The ends are exact. */
export function evenSteps(from, to, count, whole = false) {
  return Array.from({ length: count }, (_, index) => {
    if (index === 0) return from;
    if (index === count - 1) return to;
    const offset = ((to - from) * index) / (count - 1);
    return whole ? from + Math.round(offset) : withoutNoise(from + Number(offset.toPrecision(6)));
  });
}

/** Turn decimal commas into points, as in 0,2 to 0,8. Throws if a comma could as well separate two numbers. */
function withPoints(text, whole) {
  const words = text.split(/[;\s]+/).map((word) => word.replace(/,$/, ""));
  const thousands = words.find((word) => /^[-+]?\d{1,3}(,\d{3})*,0\d\d(,\d{3})*$/.test(word));
  if (whole && thousands) throw new Error(`Write ${thousands} without commas, or put a space after each.`);
  const doubtful = words.find((word) => ONE_COMMA.test(word));
  if (whole || !doubtful || text.includes(".") || words.some((word) => /,.*,/.test(word))) return text;
  if (words.length > 1 && !/,(\D|$)|\D,/.test(text)) return text.replaceAll(",", ".");
  const [one, two] = [doubtful.replace(",", "."), doubtful.replace(",", ", ")];
  throw new Error(`${doubtful} could be one number or two. Write ${one} with a point, or ${two} with a space.`);
}

function checked(word, whole) {
  const value = word.endsWith("%") ? withoutNoise(readShare(word)) : readNumber(word);
  if (!Number.isFinite(value)) throw new Error(HINT);
  if (whole && !Number.isInteger(value)) throw new Error("This setting takes only whole numbers.");
  if (whole && !Number.isSafeInteger(value)) {
    throw new Error(`A browser cannot hold every digit of ${word}. Use numbers up to ${Number.MAX_SAFE_INTEGER}.`);
  }
  return value;
}

function readPart(part, whole) {
  const range = part.trim().match(RANGE);
  if (!range) return (part.match(/\S+/g) ?? []).map((word) => checked(word, whole));
  const [from, to] = [checked(range[1], whole), checked(range[2], whole)];
  const usual = whole ? Math.abs(to - from) + 1 : USUAL_STEPS;
  const count = range[3] ? Number(range[3]) : usual;
  if (count > MAX_CELLS) throw new Error(`That is over the limit of ${MAX_CELLS} cells. Use fewer steps.`);
  if (count < 2 && from !== to) throw new Error("A range needs at least 2 steps.");
  return evenSteps(from, to, count, whole);
}

/** Read "0 to 1 in 5 steps", "1 to 4", "0, 0.5, 1", or several of those. Throws with what to type instead. */
export function readNumbers(text, whole) {
  const parts = withPoints(plain(text), whole).split(/[,;]/);
  const values = parts.flatMap((part) => readPart(part, whole));
  if (!values.length) throw new Error(HINT);
  return [...new Set(values)];
}

export function numbersAsText(values, whole) {
  const [from, to, count] = [values[0], values.at(-1), values.length];
  const isRange = count > 3 && typeof from === "number" && String(evenSteps(from, to, count, whole)) === String(values);
  return isRange ? `${from} to ${to} in ${count} steps` : values.join(", ");
}

/** How many decimals it takes to show a number whole. */
export function decimalsOf(value) {
  const [digits, exponent] = value.toExponential().split("e");
  return Math.min(20, Math.max(0, (digits.split(".")[1]?.length ?? 0) - Number(exponent)));
}
