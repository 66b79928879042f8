// The workflow as it would be queued: subgraphs opened up, and links followed past reroutes and bypassed nodes.
// The host's graphToPrompt would give this too, but calling it makes some nodes upload files.

const MUTED = 2;
const BYPASSED = 4;
const MAX_HOPS = 200; // reroutes can be wired in a ring
const MODEL_FILES = ["model_name", "unet_name", "ckpt_name"];

const executionId = (node, path) => [...path, node].map(({ id }) => id).join(":");

/** Each node by the id that the server knows it by. `path` is the subgraph nodes that it is inside. */
export function flatten(graph, path = [], entries = new Map(), uses = new Map()) {
  for (const node of graph.nodes) {
    if (node.isSubgraphNode?.()) flatten(node.subgraph, [...path, node], entries, uses);
    else if (!node.isVirtualNode) {
      uses.set(node, (uses.get(node) ?? 0) + 1);
      entries.set(executionId(node, path), { ...entryOf(node, path), use: uses.get(node) });
    }
  }
  return entries;
}

/** `widgets` has the widget that each value comes from, which may be on a subgraph node or a primitive. */
function entryOf(node, path) {
  const sent = (node.widgets ?? []).filter((widget) => widget.options?.serialize !== false);
  const widgets = Object.fromEntries(sent.map((widget) => [widget.name, widget]));
  const links = [];
  for (const [slot, input] of (node.inputs ?? []).entries()) {
    const source = follow(node.graph, linkInto(node, slot), path, 0);
    if (source?.id) {
      links.push({ name: input.name, type: input.type, ...source });
      delete widgets[input.name];
    } else if (source) widgets[input.name] = source.widget;
  }
  const values = Object.fromEntries(Object.entries(widgets).map(([name, widget]) => [name, widget.value]));
  const modes = [...path, node].map(({ mode }) => mode);
  const off = modes.includes(MUTED) ? "muted" : modes.includes(BYPASSED) ? "bypassed" : null;
  return { id: executionId(node, path), node, path, off, values, widgets, links };
}

/** The link into one of a node's inputs. A subgraph node's own getInputLink gives a link inside it instead. */
function linkInto(node, slot) {
  return node?.inputs?.[slot] ? LiteGraph.LGraphNode.prototype.getInputLink.call(node, slot) : null;
}

/** Where a link's value comes from: {id, slot} of a node, {widget} of a subgraph or a primitive, or nothing. */
function follow(graph, link, path, hops) {
  if (!link || hops > MAX_HOPS) return null;
  const slot = link.origin_slot;
  if (link.originIsIoNode) {
    const outer = path.at(-1);
    const input = outer.inputs[slot];
    const outerLink = linkInto(outer, slot);
    if (outerLink) return follow(outer.graph, outerLink, path.slice(0, -1), hops + 1);
    const widget = input?.widget && outer.getWidgetFromSlot(input);
    return widget ? { widget } : null;
  }
  const origin = graph.getNodeById(link.origin_id);
  if (!origin || origin.mode === MUTED) return null;
  if (origin.mode === BYPASSED) {
    const through = [origin.inputs[slot], ...origin.inputs].find((input) => input?.type === origin.outputs[slot]?.type);
    return follow(graph, linkInto(origin, origin.inputs.indexOf(through)), path, hops + 1);
  }
  if (origin.isSubgraphNode?.()) {
    return follow(origin.subgraph, origin.subgraph.outputs[slot]?.getLinks()[0], [...path, origin], hops + 1);
  }
  if (origin.type === "PrimitiveNode" && origin.widgets?.length) return { widget: origin.widgets[0] };
  if (origin.isVirtualNode) return follow(graph, linkInto(farEndOf(origin, graph), slot), path, hops + 1);
  return { id: executionId(origin, path), slot };
}

/** A reroute itself, or a Get node's Set node. Asking a Get node would make it show an alert when it has none. */
function farEndOf(virtual, graph) {
  if (virtual.inputs?.length) return virtual;
  const nameOf = (node) => node.widgets?.[0]?.value;
  const isSetter = (node) => node.isVirtualNode && !node.isSubgraphNode?.() && node.inputs?.length;
  return nameOf(virtual) ? graph.nodes.find((node) => isSetter(node) && nameOf(node) === nameOf(virtual)) : null;
}

/** The entries reached from these, themselves included. */
function reach(start, next) {
  const found = new Set(start);
  for (const entry of found) next(entry).forEach((other) => found.add(other));
  return [...found];
}

const sources = (entries, entry, ...types) =>
  entry.links
    .filter((link) => !types.length || types.includes(link.type))
    .flatMap((link) => entries.get(link.id) ?? []);

const consumers = (entries, entry, ...types) =>
  [...entries.values()].filter(
    (other) => !other.off && other.links.some((link) => link.id === entry.id && types.includes(link.type)),
  );

/** A node and all that feeds it, nearest first. */
export const upstreamOf = (entries, entry) => reach([entry], (one) => sources(entries, one));

/** The files of the models that these nodes load, or are given. */
function modelFiles(entries, users) {
  const upstream = reach(users, (entry) => sources(entries, entry, "MODEL", "GUIDER"));
  const loaders = upstream.filter((entry) => entry.node.outputs?.some((output) => output.type === "MODEL"));
  return loaders.flatMap((entry) => MODEL_FILES.map((name) => entry.values[name]));
}

/** The nodes at which a node's stack ends, such as Apply LoRAs or a loader. */
export function takersOf(entries, entry) {
  const onward = reach([entry], (one) => consumers(entries, one, "LORA_STACK"));
  return onward.filter(({ node }) => node.outputs?.[0]?.type !== "LORA_STACK");
}

/** Whether every node that takes a stack lets its LoRAs have layers with no place in the model. */
export const allowUnmatched = (takers) => takers.length > 0 && takers.every(({ values }) => values.allow_unmatched);

/** The files of the models that a node merges, or that its LoRAs, text encoder or VAE will be used with. */
export function wiredTo(entries, entry) {
  const type = entry.node.outputs[0]?.type;
  const onward = (...types) => reach([entry], (one) => consumers(entries, one, ...types)).slice(1);
  let files = [];
  if (type === "LORA_STACK") {
    const users = onward(type);
    files = [...modelFiles(entries, users), ...users.flatMap(({ values }) => [values.file_name, values.encoder_name])];
  } else if (type === "MODEL" && entry.links.some((link) => link.type === type)) {
    files = modelFiles(entries, [entry]);
  } else if (type === "CLIP") {
    // A LoRA node takes a model and an encoder without using them together.
    const isUse = (one) => one.links.some((link) => ["CONDITIONING", "VAE"].includes(link.type));
    files = modelFiles(entries, onward(type, "CONDITIONING").filter(isUse));
  } else if (type === "VAE") {
    const samplers = (one) => [...sources(entries, one, "LATENT"), ...consumers(entries, one, "LATENT")];
    files = modelFiles(
      entries,
      consumers(entries, entry, type).flatMap((one) => [one, ...samplers(one)]),
    );
  }
  return [...new Set(files.filter((name) => typeof name === "string"))];
}
