// Where in a prompt an axis replaces words. At first that is wherever they stand as whole words. After a click it is
// where the click put them, which the axis keeps as `places`, with the `length` that the text had.

const LETTER = /[\p{L}\p{N}\p{M}]/u;
// These scripts have no spaces, or add their endings with none.
const UNSPACED = /[\p{scx=Han}\p{scx=Hira}\p{scx=Kana}\p{sc=Hang}\p{sc=Thai}\p{sc=Laoo}\p{sc=Khmr}\p{sc=Mymr}\p{sc=Tibt}]/u;

const joins = (letter) => Boolean(letter) && LETTER.test(letter) && !UNSPACED.test(letter);

function isInsideAWord(text, at) {
  const before = [...text.slice(Math.max(0, at - 2), at)].at(-1);
  const [after] = text.slice(at, at + 2);
  return joins(before) && joins(after);
}

/** Where some letters stand in a text, if `counts` agrees. */
export function occurrences(text, find, counts = () => true) {
  const places = [];
  for (let at = find ? text.indexOf(find) : -1; at >= 0; ) {
    const isTaken = counts(at);
    if (isTaken) places.push(at);
    at = text.indexOf(find, at + (isTaken ? find.length : 1));
  }
  return places;
}

export function placesOf(text, { find, places, length }) {
  const whole = occurrences(text, find, (at) => !isInsideAWord(text, at) && !isInsideAWord(text, at + find.length));
  if (!places) return whole;
  const shift = text.length - length;
  if (!shift && places.every((at) => text.startsWith(find, at))) return places;
  const moved = places.map((at) => [at, at + shift].find((one) => whole.includes(one))); // the text has been edited
  return moved.includes(undefined) ? whole : [...new Set(moved)];
}

/** `changes` has pairs of an axis and its new words. Returns the text, and for each pair where its words are now. */
export function replaceWords(text, changes) {
  const edits = changes.flatMap(([axis, words], index) =>
    placesOf(text, axis).map((at) => ({ at, end: at + axis.find.length, words: String(words), index })),
  );
  const result = { text: "", places: changes.map(() => []), overlaps: false };
  let done = 0;
  for (const { at, end, words, index } of edits.sort((a, b) => a.at - b.at || a.end - b.end)) {
    result.overlaps ||= at < done;
    result.text += text.slice(done, at);
    result.places[index].push(result.text.length);
    result.text += words;
    done = Math.max(done, end);
  }
  result.text += text.slice(done);
  return result;
}
