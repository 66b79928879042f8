"""The real frontend in headless Chromium. WEIGHTLOOM_SCREENSHOTS names a folder to keep pictures in."""

import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=20_000)
_FLAGS = ("background-networking", "component-update", "sync", "quic", "gpu")
_NAMES = ("chromium", "chromium-browser", "google-chrome", "msedge")
# The frames above the caller are this handler, the frontend's warnDeprecated and the deprecated member.
_NOTE_DEPRECATED_USES = """() => {
    window.deprecatedUses = new Set();
    LiteGraph.alwaysRepeatWarnings = true;
    LiteGraph.onDeprecationWarning = [(message) => {
        if (/weightloom/i.test(new Error().stack.split("\\n")[4])) window.deprecatedUses.add(message);
    }];
}"""

# Runs before the frontend. It counts the pack's open requests, and notes its timer, so that no test waits for it.
_WATCH_THE_PACK = """{
    const { fetch, setInterval } = window;
    window.pack = { requests: 0, timers: [] };
    window.fetch = async (address, ...rest) => {
        if (!String(address).includes("/weightloom/")) return fetch(address, ...rest);
        pack.requests++;
        try {
            const reply = await fetch(address, ...rest);
            await reply.clone().blob();
            return reply;
        } finally {
            pack.requests--;
        }
    };
    window.setInterval = (action, ...rest) => {
        if (new Error().stack.includes("weightloom.js")) pack.timers.push(action);
        return setInterval(action, ...rest);
    };
}"""
_SETTLE = """async (withAnswers) => {
    if (!pack.timers.length) throw new Error("The pack's timer was not seen.");
    const frame = () => new Promise(requestAnimationFrame);
    const picture = () => JSON.stringify([
        app.canvas.ds.scale,
        [...app.canvas.ds.offset],
        [...document.querySelectorAll(".weightloom")].map((one) => [one.getBoundingClientRect(), one.textContent]),
    ]);
    const deadline = Date.now() + 60000;
    for (let last, same = 0; same < 2; ) {
        if (Date.now() > deadline) throw new Error("The panels never came to rest.");
        pack.timers.forEach((action) => action());
        await frame();
        await frame();
        const now = picture();
        same = now === last && !(withAnswers && pack.requests) ? same + 1 : 0;
        last = now;
    }
}"""


@contextmanager
def chromium():
    path = os.environ.get("CHROMIUM_PATH") or next(filter(None, map(shutil.which, _NAMES)), None)
    with sync_playwright() as playwright:
        # Every Windows has Edge, which is Chromium too.
        where = {"executable_path": path} if path else {"channel": "msedge" if os.name == "nt" else "chrome"}
        browser = playwright.chromium.launch(
            **where, args=["--no-first-run", *(f"--disable-{flag}" for flag in _FLAGS)]
        )
        yield browser
        browser.close()


@contextmanager
def open_comfyui(browser, server, *, vue=False, palette="dark", size=(1900, 1100)):
    settings = {"Comfy.TutorialCompleted": True, "Comfy.VueNodes.Enabled": vue, "Comfy.ColorPalette": palette}
    server.request("/api/settings", settings | {"Comfy.Minimap.Visible": False})
    context = browser.new_context(viewport={"width": size[0], "height": size[1]}, reduced_motion="reduce")
    # A pattern, since a function would be asked about each of the frontend's hundreds of files.
    context.route(re.compile(f"^(?!{re.escape(server.url)})"), lambda route: route.abort())
    context.add_init_script(_WATCH_THE_PACK)
    page = context.new_page()
    page.set_default_timeout(120_000)
    page.goto(server.url)
    page.wait_for_function(
        "window.LiteGraph?.registered_node_types.WeightloomMerge"
        " && window.app?.extensionManager.workflow.activeWorkflow && pack.timers.length"
    )
    page.wait_for_selector("#splash-loader", state="hidden")
    page.set_default_timeout(20_000)
    page.evaluate(_NOTE_DEPRECATED_USES)
    yield page
    context.close()


def settle(page, *, with_answers=True):
    """Wait until the pack has its answers from the server, and its panels have stopped changing and moving."""
    page.evaluate(_SETTLE, with_answers)


def screenshot(page, name):
    if folder := os.environ.get("WEIGHTLOOM_SCREENSHOTS"):
        settle(page)
        page.screenshot(path=Path(folder, f"{name} {page.label}.png"))


def move_off_the_tabs(page):
    """Move the pointer away from the tabs, whose previews would cover the nodes."""
    page.mouse.move(1500, 950)


def load(page, workflow, tab=None):
    """Into a new tab."""
    move_off_the_tabs(page)
    page.evaluate("([workflow, tab]) => app.loadGraphData(workflow, true, true, tab)", [workflow, tab])


def close_other_tabs(page):
    """Close all but the active tab, since each one slows the frontend down."""
    page.evaluate(
        """async () => {
            const { workflow } = app.extensionManager;
            for (const tab of workflow.openWorkflows.filter((one) => !workflow.isActive(one)))
                await workflow.closeWorkflow(tab);
        }"""
    )


def build(page, *nodes, tab=None):
    """Each node is (type, position, inputs), in which a link is (index of a node, its output). Ids count from 1."""
    view = {"ds": {"scale": 1, "offset": [0, 0]}}
    load(page, {"nodes": [], "links": [], "last_node_id": 0, "last_link_id": 0, "version": 0.4, "extra": view}, tab)
    page.evaluate(
        """(specs) => {
            app.canvas.emitBeforeChange();
            const nodes = specs.map(([type, pos]) => Object.assign(LiteGraph.createNode(type), { pos }));
            nodes.forEach((node) => app.graph.add(node));
            specs.forEach(([, , inputs], index) => Object.entries(inputs).forEach(([name, value]) => {
                const node = nodes[index];
                if (Array.isArray(value)) nodes[value[0]].connect(value[1], node, node.findInputSlot(name));
                else node.widgets.find((widget) => widget.name === name).value = value;
            }));
            app.canvas.emitAfterChange();
        }""",
        list(nodes),
    )


def edit(page, node_id, *, mode=None, **values):
    """As one step that can be undone."""
    page.evaluate(
        """([id, mode, values]) => {
            const node = app.canvas.graph.getNodeById(id);
            app.canvas.emitBeforeChange();
            node.mode = mode ?? node.mode;
            for (const widget of node.widgets) if (widget.name in values) widget.value = values[widget.name];
            app.canvas.emitAfterChange();
        }""",
        [node_id, mode, values],
    )


def _watch_for_the_end(page):
    page.evaluate(
        """() => {
            window.ended = new Promise((resolve) => {
                for (const name of ["execution_success", "execution_error", "execution_interrupted"])
                    app.api.addEventListener(name, (e) => resolve([name, e.detail]), { once: true });
            });
        }"""
    )


def start(page):
    _watch_for_the_end(page)
    page.evaluate("async () => { if (!(await app.queuePrompt(0))) window.ended = ['refused', app.lastNodeErrors]; }")


def press_save(page, which=0):
    _watch_for_the_end(page)
    page.locator(".weightloom-save").nth(which).click()
    return finish(page)


def values_of(page, kind):
    """The inputs of the one node of this kind, as they would be queued."""
    (inputs,) = (node["inputs"] for node in prompt_of(page)["output"].values() if node["class_type"] == kind)
    return inputs


def finish(page, expected="execution_success"):
    name, details = page.evaluate("window.ended")
    assert name == expected, details
    return details


def run(page, expected="execution_success"):
    start(page)
    return finish(page, expected)


def press(page, key):
    """Hold keys down for two frames, since the frontend looks at some of them only in the next frame."""
    keys = key.split("+")
    for one in keys:
        page.keyboard.down(one)
    page.evaluate("async () => { for (const _ of [1, 2]) await new Promise(requestAnimationFrame); }")
    for one in reversed(keys):
        page.keyboard.up(one)


def cell_files(images, server):
    """The files of the pictures that these cells of Compare show."""
    names = [image.get_attribute("src").split("filename=")[1].split("&")[0] for image in images.all()]
    return [server.base / "temp/weightloom" / name for name in names]


def toast_with(page, text):
    return page.locator(".p-toast-message, [data-testid=toast]").filter(has_text=text)  # older and newer frontends


def close_toast(page, text):
    """It fails unless one toast says this."""
    toast_with(page, text).get_by_role("button").click()
    expect(toast_with(page, text)).to_have_count(0)


def prompt_of(page):
    return page.evaluate("async () => JSON.parse(JSON.stringify(await app.graphToPrompt()))")


def is_shown(page, node_id, name, expected):
    """Wait until a node's widget is on show, or is not."""
    if "vue" in page.label:
        label = page.locator(f'[data-node-id="{node_id}"]').get_by_text(name, exact=True)
        expect(label).to_have_count(int(expected))
    else:
        page.wait_for_function(
            """([id, name, expected]) => {
                const node = app.graph.getNodeById(id);
                return node.isWidgetVisible(node.widgets.find((widget) => widget.name === name)) === expected;
            }""",
            arg=[node_id, name, expected],
        )
