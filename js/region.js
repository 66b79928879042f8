// The small picture on LoRAs in a Region: where its region is, with the earlier ones. It needs no run, except to
// show a mask.

import { outcomesOf } from "./runs.js";
import { hasChanged } from "./signature.js";
import { element } from "./views.js";

const KIND = "WeightloomRegion";
const SIDE = 72;
const COLOURS = ["#3b8fe0", "#e08a2b", "#1fa855", "#c257c9", "#e5484d", "#b5a920"];
const EARLIER_OPACITY = 0.45;
// Left, top, right and bottom, in sixths, as in region_masks.py.
const PLACES = {
  "left half": [0, 0, 3, 6],
  "right half": [3, 0, 6, 6],
  "top half": [0, 0, 6, 3],
  "bottom half": [0, 3, 6, 6],
  "left third": [0, 0, 2, 6],
  "middle third": [2, 0, 4, 6],
  "right third": [4, 0, 6, 6],
  everywhere: [0, 0, 6, 6],
};

/** The regions that an entry's model has been through, itself last. */
function chainOf(entries, entry) {
  const passed = new Set();
  for (let one = entry; one && !passed.has(one); ) {
    passed.add(one);
    one = entries.get(one.links.find(({ type }) => type === "MODEL")?.id);
  }
  return [...passed].filter(({ node }) => node.comfyClass === KIND).reverse();
}

function shapeOf(entries, entry) {
  if (!entry.links.some(({ name }) => name === "mask")) return { place: entry.values.place, feather: entry.values.feather };
  const [outcome] = outcomesOf(entry);
  const isCurrent = outcome && !hasChanged(outcome.submission.tab, outcome.signature, entries, entry);
  return { hasMask: true, mask: isCurrent && outcome.reports?.[0]?.thumbnail };
}

function labelOf({ place, hasMask, mask }) {
  if (hasMask) return mask ? "its mask" : "its mask, shown after a run";
  return place ?? "a place that comes through a link";
}

/** How much of a pixel's surroundings lie between two edges. */
function share(pixel, from, to, feather) {
  const [centre, reach] = [(pixel + 0.5) / SIDE, Math.max(feather, 1 / SIDE) / 2];
  const [first, last] = [Math.max(0, centre - reach), Math.min(1, centre + reach)];
  return Math.max(0, Math.min(last, to / 6) - Math.max(first, from / 6)) / (last - first);
}

/** A function that gives a region's weight at each pixel. */
async function weightsOf({ place, feather = 0, mask }) {
  if (mask) {
    const image = Object.assign(new Image(), { src: mask });
    await image.decode();
    const pen = new OffscreenCanvas(SIDE, SIDE).getContext("2d");
    pen.drawImage(image, 0, 0, SIDE, SIDE);
    const { data } = pen.getImageData(0, 0, SIDE, SIDE);
    return (x, y) => data[4 * (y * SIDE + x)] / 255;
  }
  const [left, top, right, bottom] = PLACES[place] ?? [0, 0, 0, 0];
  return (x, y) => share(x, left, right, feather) * share(y, top, bottom, feather);
}

export class RegionPicture {
  canvas = Object.assign(element("canvas", ""), { width: SIDE, height: SIDE, role: "img", ariaLabel: "The regions" });
  legend = element("div", "");
  root = element("div", "weightloom-region", this.canvas, this.legend);
  shown;

  async update(entries, entry) {
    const shapes = chainOf(entries, entry).map((one) => shapeOf(entries, one));
    const state = JSON.stringify(shapes);
    if (state === this.shown) return;
    this.shown = state;
    const colourOf = (index) => COLOURS[index % COLOURS.length];
    const isOwn = (index) => index === shapes.length - 1;
    this.legend.replaceChildren(
      ...shapes.map((shape, index) => {
        const swatch = element("i", "");
        Object.assign(swatch.style, { background: colourOf(index), opacity: isOwn(index) ? 1 : EARLIER_OPACITY });
        return element("p", "", swatch, element(isOwn(index) ? "b" : "span", "", `${index + 1}: ${labelOf(shape)}`));
      }),
    );

    const weights = await Promise.all(shapes.map(weightsOf));
    if (state !== this.shown) return;
    const pen = this.canvas.getContext("2d");
    pen.clearRect(0, 0, SIDE, SIDE);
    weights.forEach((weightAt, index) => {
      pen.fillStyle = colourOf(index);
      for (let pixel = 0; pixel < SIDE * SIDE; pixel++) {
        const [x, y] = [pixel % SIDE, Math.floor(pixel / SIDE)];
        pen.globalAlpha = weightAt(x, y) * (isOwn(index) ? 0.9 : EARLIER_OPACITY);
        pen.fillRect(x, y, 1, 1);
      }
    });
  }
}
