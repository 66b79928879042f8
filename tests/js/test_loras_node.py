"""The LoRAs node in the real frontend, worked with the mouse and the keyboard."""

import base64
import json
import re
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect
from support.browser import build, close_toast, edit, load, press, prompt_of, run, screenshot, settle, toast_with
from support.picture_texts import CIVITAI, FORGE, data_hash
from support.random_models import main_layers, random_lora, random_model, write
from workflows import lora_rows

DEEP = {"depth": 12}
INK, PAPER, CAT = (f"Browser é/{name}.safetensors" for name in ("styles/ink", "styles/paper", "cat & <b>"))
OUTFITS = "Browser é/mira.safetensors"


@pytest.fixture(scope="module", autouse=True)
def _library(base):
    loras = base / "models/loras"
    write(base / "models/diffusion_models/Browser é/deep.safetensors", random_model("anima", **DEEP))
    write(loras / INK, random_lora(main_layers("anima", **DEEP)), metadata={"trigger": "ink wash"})
    write(loras / PAPER, random_lora(main_layers("anima", **DEEP), seed=2))
    write(loras / CAT, random_lora(main_layers("z_image")), metadata={"trigger": "<img src=x onerror=injected=1>"})
    (loras / PAPER).with_suffix(".civitai.info").write_text('{"trainedWords": ["rough paper"]}')
    write(loras / OUTFITS, random_lora(main_layers("anima", **DEEP)))
    (loras / OUTFITS).with_suffix(".civitai.info").write_text('{"trainedWords": ["mira, cape", "mira, armour"]}')
    Image.radial_gradient("L").save((loras / INK).with_suffix(".preview.png"))
    yield
    for folder in base.glob("models/*/Browser é"):
        shutil.rmtree(folder)


def wired(page, loras="[]"):
    convert = {
        "file_name": "diffusion_models/Browser é/deep.safetensors",
        "filename_prefix": "rows",
        "lora_stack": (0, 0),
    }
    build(page, ("WeightloomLoras", [200, 200], {"loras": loras}), ("WeightloomConvert", [800, 200], convert))
    return page.locator(".weightloom-row")


def state(page):
    (text,) = (n["inputs"]["loras"] for n in prompt_of(page)["output"].values() if "loras" in n["inputs"])
    return [row | {"name": row["name"].replace("\\", "/")} for row in json.loads(text)]


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()


def point(locator, across=0.5, down=0.5):
    settle(locator.page, with_answers=False)  # the node may still be growing
    box = locator.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def test_rows_are_added_changed_reordered_and_undone(page):
    rows, picker = wired(page), page.locator(".weightloom-picker")
    page.get_by_label("Add a LoRA").click()
    picker.get_by_text("Browser é/").click()
    picker.get_by_text("styles/").click()
    expect(picker.locator("button span")).to_have_text(["‹ Browser é/styles", "ink", "paper"])  # noqa: RUF001
    screenshot(page, "Picker")
    picker.get_by_text("ink").click()
    for words in ("PAP styles", "cat &"):
        page.get_by_label("Add a LoRA").click()
        page.keyboard.type(words)
        expect(picker.locator("button")).to_have_count(1)
        page.keyboard.press("Enter")
    facts = ["Anima · fits · ink wash", "Anima · fits · rough paper", "Z-Image · will not load · <img src=x"]
    expect(rows.locator(".weightloom-facts")).to_contain_text(facts)
    expect(rows.locator(".weightloom-problem")).to_contain_text("is a LoRA for Z-Image")
    expect(rows.first.locator(".weightloom-picture img")).to_have_js_property("naturalWidth", 256)
    assert (page.locator(".weightloom-picture img").count(), page.evaluate("window.injected")) == (1, None)
    screenshot(page, "Rows")

    rows.last.get_by_role("switch").click()
    expect(rows.locator(".weightloom-problem")).to_have_count(0)
    x, y = point(rows.first.get_by_label("Strength", exact=True))
    drag(page, (x, y), (x - 30, y))
    rows.nth(1).get_by_label("Strength", exact=True).click()
    page.keyboard.type("-0,25\n")
    drag(page, point(rows.first.locator(".weightloom-grip")), point(rows.last, down=0.9))
    ink, paper, cat = (
        {"name": name, "on": name != CAT, "strength": strength}
        for name, strength in ((INK, 0.7), (PAPER, -0.25), (CAT, 1))
    )
    assert state(page) == [paper, cat, ink]
    rows.nth(1).get_by_label("Remove").click()
    assert state(page) == [paper, ink]
    run(page)
    expect(page.locator(".weightloom-report", has_text="2 of 2 LoRAs on")).to_contain_text("rough paper, ink wash")
    expect(page.locator(".weightloom-report", has_text=re.compile("[Ss]aved .*safetensors · "))).to_contain_text(
        "ink.safetensors at 0.7"
    )

    for key, names in (("z", "paper cat ink"), ("z", "ink paper cat"), ("y", "paper cat ink")):
        settle(page)
        press(page, f"Control+{key}")
        expect(rows.locator(".weightloom-name")).to_contain_text(names.split())
    assert state(page) == [paper, cat, ink]


def test_an_open_row_has_clip_strength_words_and_bars_that_write_the_text(page):
    row = wired(page, lora_rows(INK, block_weights="llm_adapter=0, 11=0.5"))
    row.get_by_label("More settings").click()
    bars, text = row.locator(".weightloom-block-bars"), row.get_by_label("Block weights")
    expect(bars.locator(".weightloom-column")).to_have_count(12)
    settle(page)  # for the node to grow
    drag(page, point(bars, 0.5 / 12, 0.99), point(bars, 3.5 / 12, 0.99))
    expect(text).to_have_value("llm_adapter=0, 0-3=0, 11=0.5")
    for label, typed in (("CLIP strength", "0.4"), ("Trigger words", "my words")):
        row.get_by_label(label).fill(typed)
        page.keyboard.press("Enter")
    row.get_by_label("Depth").select_option("40")
    settings = {"block_weights": "llm_adapter=0, 0-3=0, 11=0.5", "strength_clip": 0.4, "trigger_words": "my words"}
    assert state(page) == [{"name": INK, **settings, "depth": 40}]
    row.get_by_label("Depth").select_option("auto")
    expect(row.locator(".weightloom-fits")).to_be_visible()
    screenshot(page, "Open row")
    text.fill("0-20=0.5")
    page.keyboard.press("Enter")
    expect(row.locator(".weightloom-problem")).to_contain_text("this model has blocks 0-11")


def test_rows_are_copied_saved_and_reloaded(page):
    rows = wired(page, lora_rows(INK, PAPER, strength=0.5))
    expect(rows).to_have_count(2)
    page.evaluate(
        """() => {
            app.canvas.copyToClipboard([app.graph.getNodeById(1)]);
            app.canvas.pasteFromClipboard({ position: [200, 600] });
        }"""
    )
    expect(rows).to_have_count(4)
    rows.last.get_by_role("switch").click()
    before = prompt_of(page)
    texts = [json.loads(node["inputs"]["loras"]) for node in before["output"].values() if "loras" in node["inputs"]]
    assert sorted([row.get("on", True) for row in text] for text in texts) == [[True, False], [True, True]]
    load(page, before["workflow"])
    expect(page.locator(".weightloom-row-off")).to_have_count(1)
    expect(rows).to_have_count(4)
    assert prompt_of(page)["output"] == before["output"]


def test_text_that_is_no_list_is_kept_and_can_be_corrected(page):
    rows = wired(page, '[{"name": "anima.safetensors"')
    editor = page.locator(".weightloom-rows textarea")
    expect(editor).to_have_value('[{"name": "anima.safetensors"')
    editor.fill(lora_rows(INK))
    editor.blur()
    expect(rows).to_have_count(1)


def test_the_model_is_found_past_reroutes_and_other_packs_set_and_get_nodes(page):
    page.evaluate(
        """() => ["Set", "Get"].forEach((kind) => LiteGraph.registerNodeType(kind, class extends LGraphNode {
            isVirtualNode = true;
            constructor() {
                super(kind);
                this.addWidget("text", "name", "", () => {});
                kind === "Set" ? this.addInput("value", "*") : this.addOutput("value", "*");
            }
            getInputLink() { window.asked = true; }  // the usual ones show an alert if they have no Set node
        }))"""
    )
    build(
        page,
        ("WeightloomAnimaLoader", [100, 600], {"model_name": "z_image.safetensors"}),
        ("Set", [600, 600], {"name": "base", "value": (0, 0)}),
        ("Get", [600, 450], {"name": "base"}),
        ("WeightloomLoras", [100, 200], {"loras": lora_rows(INK, CAT)}),
        ("Reroute", [600, 200], {"": (3, 0)}),
        ("WeightloomApplyLoras", [900, 200], {"model": (2, 0), "lora_stack": (4, 0)}),
    )
    expect(page.locator(".weightloom-facts")).to_contain_text(["Anima · will not load", "Z-Image · fits"])
    assert not page.evaluate("window.asked")


def test_inside_a_subgraph(page):
    rows = wired(page, lora_rows(INK, PAPER))
    expect(rows).to_have_count(2)
    page.evaluate(
        """() => {
            const { subgraph, node } = app.graph.convertToSubgraph(new Set([app.graph.getNodeById(1)]));
            app.canvas.openSubgraph(subgraph, node);
        }"""
    )
    expect(rows.locator(".weightloom-fits:visible")).to_have_count(2)  # the model is outside
    settle(page)
    rows.last.get_by_role("switch").click()
    assert [row.get("on", True) for row in state(page)] == [True, False]
    run(page)
    expect(page.get_by_text("1 of 2 LoRAs on")).to_be_visible()
    screenshot(page, "Subgraph")
    rows.last.get_by_role("switch").click()
    page.evaluate("app.canvas.setGraph(app.rootGraph)")
    expect(page.locator(".weightloom-report", has_text=re.compile("[Ss]aved .*safetensors · "))).to_contain_text(
        "Out of date"
    )
    edit(page, 2, filename_prefix="rows_again")
    run(page)
    expect(page.locator(".weightloom-report", has_text="rows_again")).to_contain_text("paper.safetensors at 1")


def test_strokes_typed_text_and_an_open_row_survive_a_slow_server_shortcuts_and_undo(page):
    row = wired(page, lora_rows(INK))
    row.get_by_label("More settings").click()
    bars, text = row.locator(".weightloom-block-bars"), row.get_by_label("Block weights")
    expect(bars.locator(".weightloom-column")).to_have_count(12)
    settle(page)  # for the node to grow
    held = []
    page.route("**/weightloom/describe*", lambda route: held.append(route))
    for block in (0, 2, 4):
        page.mouse.click(*point(bars, (block + 0.5) / 12, 0.99))
        settle(page, with_answers=False)
    expect(text).to_have_value("0=0, 2=0, 4=0")
    text.click()
    press(page, "End")
    page.keyboard.type(", llm_adapter=0")
    page.mouse.click(*point(bars, 6.5 / 12, 0.99))
    expect(text).to_have_value("0=0, 2=0, 4=0, llm_adapter=0, 6=0")
    for route in held:
        route.continue_()
    page.unroute("**/weightloom/describe*")

    page.evaluate(
        """() => document.addEventListener("keydown", function asTheHostWould(event) {
            if (event.key !== "s") return;
            document.removeEventListener("keydown", asTheHostWould);
            window.toSave = app.graph.getNodeById(1).widgets[0].value;
            event.preventDefault();
            event.stopImmediatePropagation();
        })"""
    )
    row.get_by_label("Strength", exact=True).click()
    page.keyboard.type("0.35")
    press(page, "Control+s")
    assert json.loads(page.evaluate("window.toSave"))[0]["strength"] == 0.35

    page.evaluate("app.canvas.select(app.graph.getNodeById(1))")
    row.get_by_role("switch").click()
    press(page, "Backspace")
    assert state(page)[0]["on"] is False
    press(page, "Control+z")
    expect(page.locator(".weightloom-row-off")).to_have_count(0)
    expect(text).to_be_visible()


def paste(page, text="", html=""):
    page.evaluate(
        """([text, html]) => {
            const clipboardData = new DataTransfer();
            clipboardData.setData("text/plain", text);
            clipboardData.setData("text/html", html);
            document.activeElement.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
        }""",
        [text, html],
    )


def test_pasted_tags_and_power_lora_rows_become_rows_and_nothing_is_said_twice(page):
    rows = wired(page)
    page.evaluate("document.activeElement.blur(), app.canvas.select(app.graph.getNodeById(1))")
    assert page.evaluate("app.graph.getNodeById(1).outputs.length") == 5
    paste(page, "a fox, <lora:INK:0.8>, <lora:styles/paper:0.5:0.2>")
    expect(rows).to_have_count(2)
    power = {"on": False, "lora": CAT, "strength": 0.3, "strengthTwo": None}
    copied = json.dumps({"nodes": [{"widgets_values": [{}, power, ""]}]}, ensure_ascii=False)
    paste(page, html=f'<span data-metadata="{base64.b64encode(copied.encode()).decode()}"></span>')
    page.get_by_label("Add a LoRA").click()
    paste(page, f'"lora_1": {json.dumps(power | {"on": True, "lora": INK})},')
    expect(rows).to_have_count(4)
    assert state(page) == [
        {"name": INK, "on": True, "strength": 0.8},
        {"name": PAPER, "on": True, "strength": 0.5, "strength_clip": 0.2},
        {"name": CAT, "on": False, "strength": 0.3},
        {"name": INK, "on": True, "strength": 0.3},
    ]
    run(page)
    expect(page.get_by_text("3 of 4 LoRAs on")).to_be_visible()
    expect(page.get_by_text("is on twice")).to_have_count(1)

    edit(page, 1, loras=lora_rows("gone.safetensors"))
    run(page, "refused")
    settle(page)
    expect(page.locator(".weightloom-problem", has_text="gone.safetensors is not in")).to_have_count(1)


def test_a_row_shows_its_range_and_a_stack_that_no_node_of_ours_took_is_warned_of(page):
    build(
        page,
        ("WeightloomLoras", [100, 200], {"loras": lora_rows("anima.safetensors")}),
        ("OtherApplier", [700, 200], {"lora_stack": (0, 0)}),
        ("WeightloomAnimaLoader", [100, 650], {"model_name": "anima.safetensors"}),
        ("WeightloomApplyLoras", [700, 400], {"model": (2, 0), "lora_stack": (0, 0)}),
        ("PreviewAny", [1200, 400], {"source": (3, 0)}),
    )
    row, lost = page.locator(".weightloom-row"), page.get_by_text("No Weightloom node took this stack")
    expect(row.locator(".weightloom-facts")).to_have_text("Anima · fits · loomy")
    row.get_by_label("More settings").click()
    row.get_by_label("End", exact=True).fill("0,4")
    page.keyboard.press("Enter")
    expect(row.locator(".weightloom-facts")).to_have_text("Anima · fits · denoising 0\u201340% · loomy")
    assert state(page) == [{"name": "anima.safetensors", "end": 0.4}]
    for _ in range(2):  # the second is from the cache
        run(page)
        expect(page.get_by_text("1 LoRA applied")).to_be_visible()
        expect(lost).to_have_count(0)
    edit(page, 4, mode=2)
    edit(page, 5, mode=2)
    run(page)
    expect(lost).to_contain_text("the range of anima.safetensors, from 0 to 0.4 of the denoising")


def test_a_pasted_prompt_keeps_its_good_tags_and_shows_what_is_wrong_with_the_rest(page):
    rows = wired(page)
    page.evaluate("document.activeElement.blur(), app.canvas.select(app.graph.getNodeById(1))")
    paste(page, "<lora:papr:0.7> [<lora:styles/ink:0.8:0.5>::0.4] <lora:mira:1:dyn=4>\n# <lora:mira>")
    expect(rows.first).to_contain_text("papr is not in models/loras")
    rows.first.get_by_role("button", name="paper.safetensors").click()
    page.get_by_label("Swap the two strengths").click()
    assert state(page) == [
        {"name": PAPER, "on": True, "strength": 0.7},
        {"name": INK, "on": True, "strength": 0.5, "strength_clip": 0.8, "start": 0, "end": 0.4},
    ]
    expect(rows.last.get_by_label("Strength", exact=True)).to_have_value("0.50")
    notices = page.locator(".weightloom-notices p")
    expect(notices).to_contain_text(["cuts the LoRA's rank", "is in a comment"])
    notices.first.get_by_label("Close").click()
    expect(notices).to_have_count(1)


def test_other_words_are_offered_and_outlast_choosing_the_same_file_and_a_stroke_wins(page):
    row = wired(page, lora_rows(OUTFITS, block_weights="0-3=0.5, mlp=0"))
    expect(row.locator(".weightloom-facts")).to_contain_text("2 sets of words · mira, cape")
    row.get_by_label("More settings").click()
    row.get_by_label("Use mira, armour").click()
    row.get_by_label("Choose another LoRA").click()
    page.locator(".weightloom-picker").get_by_text("mira").click()
    assert state(page)[0]["trigger_words"] == "mira, armour"

    bars = row.locator(".weightloom-block-bars")
    expect(bars.locator(".weightloom-column")).to_have_count(12)
    settle(page)
    box = bars.bounding_box()
    bars.click(position={"x": box["width"] * 6.5 / 12, "y": box["height"] / 3})
    expect(row.get_by_label("Block weights")).to_have_value("0-3=0.5, mlp=0, 6=1")


def test_rows_stay_when_they_are_promoted_and_the_side_panel_lists_no_panel(page):
    rows = wired(page, lora_rows(INK, PAPER))
    expect(rows).to_have_count(2)
    page.evaluate("app.canvas.selectNode(app.graph.getNodeById(1))")
    page.get_by_label("Toggle properties panel").click()
    expect(page.get_by_test_id("properties-panel")).to_contain_text("LoRAs (Weightloom)")
    expect(page.get_by_test_id("properties-panel")).not_to_contain_text("weightloom_panel")
    page.evaluate("app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', false)")
    page.evaluate(
        """() => {
            const { subgraph, node } = app.graph.convertToSubgraph(new Set([app.graph.getNodeById(1)]));
            const [inner] = subgraph.nodes;
            subgraph.addInput("loras", "STRING").connect(inner.inputs.find(({ name }) => name === "loras"), inner);
            app.canvas.openSubgraph(subgraph, node);
        }"""
    )
    expect(rows.locator(".weightloom-fits:visible")).to_have_count(2)
    rows.last.get_by_role("switch").click()
    assert [row.get("on", True) for row in state(page)] == [True, False]
    assert '"on":false' in page.evaluate("app.rootGraph.nodes.find((one) => one.isSubgraphNode()).widgets[0].value")


def with_two_passes(page, rows, **stack):
    """Node 1 has the rows, and 2 is a LoRA Stack. Nodes 7 and 8 are the samplers."""
    prompt = {"positive": (4, 0), "negative": (4, 0), "model": (3, 0), "cfg": 1}
    build(
        page,
        ("WeightloomLoras", [100, 150], {"loras": json.dumps(rows)}),
        ("WeightloomLoraStack", [560, 150], {"lora_stack": (0, 0), **stack}),
        ("WeightloomAnimaLoader", [1000, 150], {"model_name": "anima.safetensors"}),
        ("WeightloomApplyLoras", [1000, 450], {"model": (2, 0), "lora_stack": (1, 0)}),
        ("FixedPrompt", [1000, 700], {}),
        ("EmptySD3LatentImage", [1000, 850], {"width": 32, "height": 32}),
        ("KSampler", [1450, 150], prompt | {"latent_image": (5, 0), "steps": 8, "control_after_generate": "fixed"}),
        ("KSampler", [1450, 550], prompt | {"latent_image": (6, 0), "steps": 3, "denoise": 0.4}),
        ("PreviewAny", [560, 850], {"source": (7, 0)}),
    )
    return page.locator(".weightloom-row")


def test_a_row_counts_steps_and_says_after_a_run_in_which_it_acted(page):
    stack = {"lora_name": "anima_small.safetensors", "start_at_step": 6}
    row = with_two_passes(page, [{"name": "anima.safetensors", "end": 0.25}], **stack)
    for _ in range(2):  # the second time, the first pass is from the cache
        run(page)
        expect(row).to_contain_text("Last time it acted in steps 1\u20132 of 8, and in no step of 3.")
        expect(page.get_by_text("anima_small.safetensors acted in steps 7\u20138 of 8, and in no step")).to_be_visible()
        settle(page)
        expect(page.get_by_text("did nothing")).to_have_count(0)

    row.get_by_label("More settings").click()
    row.get_by_label("Kind of range").select_option("steps")
    for label, typed in (("Start at step", "0.5"), ("Start at step", "9"), ("End at step", "12")):
        row.get_by_label(label).fill(typed)
        page.keyboard.press("Enter")
    assert state(page) == [{"name": "anima.safetensors", "start_at_step": 9, "end_at_step": 12}]
    expect(row.locator(".weightloom-facts")).to_contain_text("fits · steps 10\u201312")
    expect(row).not_to_contain_text("Last time")
    run(page)
    cause = "did nothing: it acts in steps 10\u201312, and the sampler has only 8 steps"
    expect(row).to_contain_text(cause)
    screenshot(page, "Steps")
    close_toast(page, cause)


def test_a_pictures_whole_text_pastes_to_its_row_or_to_a_page(page, server):
    rows = wired(page)
    page.evaluate("document.activeElement.blur(), app.canvas.select(app.graph.getNodeById(1))")
    paste(page, FORGE.format(hash=data_hash(server.base / "models/loras" / PAPER)))
    expect(rows).to_have_count(1)
    expect(page.get_by_text("only the negative prompt or a later pass has it: grain.")).to_be_visible()
    (server.base / "models/loras" / CAT).with_suffix(".civitai.info").write_text('{"id": 7002}')
    for count, version in ((2, 7002), (3, 9)):
        paste(page, CIVITAI.replace("RESOURCE", f'"air":"urn:air:anima:lora:civitai:7001@{version}"'))
        expect(rows).to_have_count(count)
    assert state(page)[:2] == [{"name": name, "on": True, "strength": 0.7} for name in (PAPER, CAT)]
    expect(page.get_by_role("link", name="https://civitai.com/models/7001?modelVersionId=9")).to_be_visible()


def test_a_row_goes_by_the_node_that_takes_its_stack(page, server):
    odd = random_lora(main_layers("anima", **DEEP) | {"blocks.0.nowhere.weight": (8, 8)})
    write(server.base / "models/loras/Browser é/odd.safetensors", odd)
    row = wired(page, lora_rows("Browser é/odd.safetensors", strength_clip=0.3))
    expect(row).to_contain_text("will not load")
    expect(row.locator(".weightloom-facts")).to_contain_text("CLIP 0.3")
    edit(page, 2, allow_unmatched=True)
    expect(row.locator(".weightloom-fits")).to_be_visible()
    edit(page, 1, loras=lora_rows(INK, end=0.5))
    expect(row.locator(".weightloom-problem")).to_contain_text("Convert Model File bakes LoRAs in")
    expect(row).to_contain_text("will not load")


def test_the_keyboard_loses_nothing_that_was_typed(page):
    rows = wired(page, lora_rows(INK, PAPER, OUTFITS))
    strength = rows.first.get_by_label("Strength", exact=True)
    strength.click()
    page.keyboard.type("0.4")
    page.keyboard.press("ArrowUp")
    assert state(page)[0]["strength"] == 0.45
    page.keyboard.press("ArrowUp")
    press(page, "Control+z")
    expect(strength).to_have_value("0.45")

    rows.first.get_by_label("More settings").click()
    for typed in ("33%", "a third"):
        rows.first.get_by_label("End", exact=True).fill(typed)
        page.keyboard.press("Enter")
    expect(toast_with(page, "Type a number, such as 0.33 or 33%.")).to_be_visible()
    assert state(page)[0]["end"] == 0.33

    rows.first.get_by_label("Trigger words").fill("typed")
    x, y = point(strength)
    drag(page, (x, y), (x + 20, y))
    assert state(page)[0]["strength"] == 0.65
    press(page, "Control+z")
    expect(strength).to_have_value("0.45")
    assert state(page)[0]["trigger_words"] == "typed"

    page.get_by_label("Add a LoRA").click()
    page.keyboard.press("Escape")
    expect(page.get_by_label("Add a LoRA")).to_be_focused()
    page.mouse.dblclick(*point(rows.nth(1).get_by_label("Remove", exact=True)))
    assert [row["name"] for row in state(page)] == [INK, OUTFITS]
