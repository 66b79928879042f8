import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { element, fileView, reportView } from "./views.js";

const OLDEST_HOST = [0, 30];
const MIN_WIDTH = 340;
const MARGIN = 6;

const isFileInput = (widget) => widget.type === "combo" && widget.name.endsWith("_name");

/** A panel at the foot of the node that makes the node as tall as its content. */
function addPanel(node) {
  const file = element("div", "weightloom-file");
  const report = element("div", "weightloom-report");
  const content = element("div", "weightloom", file, report);
  let height = 0;
  const room = () => height + 2 * MARGIN;
  const widget = node.addDOMWidget("weightloom_panel", "weightloom", element("div", "", content), {
    serialize: false,
    hideOnZoom: false,
    margin: MARGIN,
    getMinHeight: room,
    getMaxHeight: room,
  });
  widget.serialize = false; // the option keeps it out of the prompt, and this out of the saved workflow
  const observer = new ResizeObserver(() => {
    if (!content.offsetWidth || content.offsetHeight === height) return; // no width means that it is off screen
    height = content.offsetHeight;
    node.setSize([node.size[0], node.computeSize()[1]]);
    node.setDirtyCanvas(true, true);
  });
  observer.observe(content);
  after(node, "onRemoved", () => observer.disconnect());
  node.setSize([Math.max(node.size[0], MIN_WIDTH), node.size[1]]);
  return { file, report };
}

/** Add to a callback, keeping whatever other extensions put there. */
function after(owner, name, extra) {
  const earlier = owner[name];
  owner[name] = function (...args) {
    const result = earlier?.apply(this, args);
    extra(...args);
    return result;
  };
}

function describeChosenFile(node, panel) {
  const widgets = node.widgets.filter(isFileInput);
  if (!widgets.length) return;
  let latest = 0;
  let timer;
  async function describe() {
    const request = ++latest;
    if (!widgets[0].value || widgets[0].value === "None") return panel.file.replaceChildren();
    const query = new URLSearchParams([["node", node.comfyClass], ...widgets.map((w) => [w.name, w.value ?? ""])]);
    const found = await api
      .fetchApi(`/weightloom/describe?${query}`)
      .then((response) => response.json())
      .catch(() => null);
    if (request === latest) panel.file.replaceChildren(...(found ? fileView(found) : []));
  }
  function soon() {
    clearTimeout(timer);
    timer = setTimeout(describe, 100);
  }
  for (const widget of widgets) {
    after(widget, "callback", () => {
      panel.report.replaceChildren(); // it was about the other file
      soon();
    });
  }
  after(node, "onConfigure", soon);
  after(node, "refreshComboInNode", soon);
  soon();
}

async function warnOfOldHost() {
  const version = (await api.getSystemStats()).system.comfyui_version ?? "0.0";
  const [major, minor] = version.match(/\d+/g).map(Number);
  if (major > OLDEST_HOST[0] || minor >= OLDEST_HOST[1]) return;
  const detail = `Weightloom needs ComfyUI ${OLDEST_HOST.join(".")} or newer, and this is ${version}. Update ComfyUI.`;
  app.extensionManager?.toast?.add({ severity: "error", summary: "Weightloom", detail });
}

app.registerExtension({
  name: "weightloom",
  init() {
    const href = new URL("weightloom.css", import.meta.url);
    document.head.append(Object.assign(document.createElement("link"), { rel: "stylesheet", href }));
  },
  setup: warnOfOldHost,
  nodeCreated(node) {
    if (!node.comfyClass?.startsWith("Weightloom")) return;
    const panel = addPanel(node);
    describeChosenFile(node, panel);
    after(node, "onExecuted", (output) => {
      const open = panel.report.querySelector("details")?.open ?? node.comfyClass === "WeightloomInspect";
      panel.report.replaceChildren(...(output?.weightloom ?? []).flatMap((report) => reportView(report, open)));
      // The report repeats what was known from the header, and adds to it.
      if (output?.weightloom) panel.file.replaceChildren();
    });
  },
});
