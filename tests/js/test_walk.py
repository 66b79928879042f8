"""A seeded walk of ordinary edits. The judge knows each node by its title, and goes by the prompt that would be queued.

WEIGHTLOOM_WALK sets the number of edits.
"""

import json
import os
import random

from support.browser import build, move_off_the_tabs, press, prompt_of, run, settle
from workflows import axis, lora_rows

COMPARE = "WeightloomCompare"
FILES = ("anima.safetensors", "anima_small.safetensors")
_HELPERS = """() => {
    window.everyNode = (graph = app.rootGraph) =>
        graph.nodes.flatMap((node) => (node.isSubgraphNode?.() ? everyNode(node.subgraph) : [node]));
    window.asOneEdit = (action) => {
        app.canvas.emitBeforeChange();
        action();
        app.canvas.emitAfterChange();
    };
    window.pasteCopyOf = (nodes, retitle) => {
        const before = new Set(everyNode());
        app.canvas.copyToClipboard(nodes);
        app.canvas.pasteFromClipboard({ position: [100, 700] });
        const copies = everyNode().filter((node) => !before.has(node));
        for (const node of copies) node.title = retitle(node.title);
        return copies;
    };
}"""
# Each is given a random number from 0 to 1, and the number of the edit.
_EDITS = {
    "chain a copy": """const all = app.graph.nodes.filter(({ type }) => type === "AddToImage");
        const node = all[Math.floor(random * all.length)];
        if (!node || everyNode().length > 20) return;
        const links = node.outputs[0].links.map((id) => app.graph.getLink(id));
        const takers = links.map((link) => [link.target_id, link.target_slot]);
        const [copy] = pasteCopyOf([node], (title) => `copy ${number} of ${title}`);
        node.connect(0, copy, 0);
        for (const [id, slot] of takers) copy.connect(0, app.graph.getNodeById(id), slot);""",
    "paste all": "if (everyNode().length < 12) pasteCopyOf(app.graph.nodes, (title) => `${title}, pasted ${number}`);",
    "pack": """const nodes = app.graph.nodes.filter((_, index) => Math.floor(random * 2 ** (index + 1)) % 2);
        if (nodes.length) app.graph.convertToSubgraph(new Set(nodes));""",
    "unpack": """const all = app.graph.nodes.filter((node) => node.isSubgraphNode?.());
        if (all.length) app.graph.unpackSubgraph(all[Math.floor(random * all.length)]);""",
    "reorder": """const [rows] = everyNode().find(({ type }) => type === "WeightloomLoras").widgets;
        rows.value = JSON.stringify(JSON.parse(rows.value).reverse());""",
    "set a value": """const all = everyNode().filter(({ type }) => type === "AddToImage");
        all[Math.floor(random * all.length)].widgets[0].value = number / 100 + 0.005;""",
    "type a seed": """const node = app.graph.nodes.find(({ type }) => type === "ImageAddNoise");
        if (node) node.widgets[0].value = number;""",
}
_PANELS = """() => Object.fromEntries(everyNode().filter(({ type }) => type.startsWith("Weightloom")).map((node) => {
    const panel = node.widgets.find(({ name }) => name === "weightloom_panel").element;
    return [node.title, [panel.querySelectorAll(".weightloom-run").length, panel.textContent.includes("Out of date")]];
}))"""


class Judge:
    def __init__(self, page):
        self.page, self.ran, self.rolled = page, {}, {}
        self.look()

    def look(self):
        self.prompt = prompt_of(self.page)["output"]
        self.ids = {node["_meta"]["title"]: node_id for node_id, node in self.prompt.items()}

    def title_of(self, node_id):
        return self.prompt[node_id]["_meta"]["title"]

    def settings(self, node_id, varied=()):
        """All that a node rests on, by title, less the values that are `varied`."""
        title, inputs = self.title_of(node_id), dict(self.prompt[node_id]["inputs"])
        found = {}
        for name, value in inputs.items():
            if isinstance(value, list):
                found |= self.settings(value[0], varied) | {(title, name): self.title_of(value[0])}
            elif name == "loras":
                found[title, name] = [row["name"] for row in json.loads(value)]
            elif name not in ("x", "y") and (title, name) not in varied:
                found[title, name] = value
        return found

    def ours(self):
        for title, node_id in self.ids.items():
            if self.prompt[node_id]["class_type"].startswith("Weightloom"):
                varied = [(title.replace("compare", "add"), "value")] if title.startswith("compare") else []
                yield title, self.settings(node_id, varied)

    def run(self):
        self.ran |= dict(self.ours())
        run(self.page)
        self.look()
        for _, settings in self.ours():
            self.rolled |= {key: value for key, value in settings.items() if key[1] == "seed"}

    def check_axes(self):
        for title, node_id in self.ids.items():
            if title.startswith("compare"):
                x, y = (json.loads(self.prompt[node_id]["inputs"][name]) for name in "xy")
                prefix = node_id[: node_id.rfind(":") + 1]
                for one, subject in ((x, "add"), (y, "loras")):
                    assert self.ids[title.replace("compare", subject)] in (one["node"], prefix + one["node"])
                rows = json.loads(self.prompt[self.ids[title.replace("compare", "loras")]]["inputs"]["loras"])
                assert rows[y["row"]]["name"] == FILES[1]

    def check_reports(self):
        expected = {}
        for title, now in self.ours():
            then = self.ran.get(title)
            if then:
                now |= {key: then[key] for key, value in self.rolled.items() if now.get(key) == value and key in then}
            expected[title] = [int(bool(then)), bool(then) and now != then]
        assert self.page.evaluate(_PANELS) == expected


def test_after_each_edit_axes_and_reports_are_on_their_own_nodes_and_out_of_date_is_true(page):
    build(page, ("EmptyImage", [100, 100], {}), tab=f"other {page.label}")
    x, y = axis(2, "value", [0.1, 0.2]), axis(4, "loras", [0.5], row=1, field="strength")
    build(
        page,
        ("EmptyImage", [100, 150], {"width": 16, "height": 16}),
        ("AddToImage", [400, 150], {"image": (0, 0)}),
        ("ImageAddNoise", [700, 150], {"image": (1, 0), "seed": 5, "control_after_generate": "randomize"}),
        ("WeightloomLoras", [100, 400], {"loras": lora_rows(*FILES)}),
        ("DrawText", [550, 400], {"text": (3, 3)}),
        ("ImageBatch", [1000, 150], {"image1": (2, 0), "image2": (4, 0)}),
        (COMPARE, [1300, 150], {"image": (5, 0), "x": x, "y": y}),
        ("WeightloomSaveLora", [1000, 500], {"lora_stack": (3, 0), "save_when": "I press Save"}),
        tab=f"walk {page.label}",
    )
    page.evaluate(_HELPERS)
    titles = ["empty", "add", "noise", "loras", "text", "batch", "compare", "save"]
    page.evaluate(
        "(titles) => asOneEdit(() => app.graph.nodes.forEach((node, at) => (node.title = titles[at])))", titles
    )
    undo_depth = "app.extensionManager.workflow.activeWorkflow.changeTracker.undoQueue.length"
    first_state, judge, chance = page.evaluate(undo_depth), Judge(page), random.Random(page.label)
    steps = ["run", "chain a copy", "pack", "unpack", "run", "pack", "paste all", "switch tabs", "undo", "reorder"]
    kinds = [*_EDITS, "run", "run", "undo", "undo", "switch tabs"]
    steps += chance.choices(kinds, k=int(os.environ.get("WEIGHTLOOM_WALK", "8")))
    for number, step in enumerate(steps):
        print(number, step)
        if step == "run":
            judge.run()
        elif step == "undo" and page.evaluate(undo_depth) > first_state:
            page.evaluate("app.canvas.canvas.focus()")
            press(page, "Control+z")
        elif step == "switch tabs":
            for tab in ("other", "walk"):
                page.locator(".workflow-tab", has_text=f"{tab} {page.label}").click()
                move_off_the_tabs(page)
                settle(page)
        elif step in _EDITS:
            page.evaluate(f"([random, number]) => asOneEdit(() => {{ {_EDITS[step]} }})", [chance.random(), number])
        settle(page)
        judge.look()
        judge.check_axes()
        judge.check_reports()
