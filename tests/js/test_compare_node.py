"""Compare and the Save button in the real frontend."""

import json
import re

import pytest
from PIL import Image
from playwright.sync_api import expect
from support import miniature
from support.browser import build, cell_files, edit, load, press, press_save, prompt_of, run, screenshot, values_of
from support.files import metadata_of
from support.pictures import look_at, read_picture
from support.prompts import CHANGES
from support.random_models import random_lora, write
from support.shapes import SIDE
from workflows import axis, example, lora_rows

import weightloom

COMPARE = "WeightloomCompare"


def x_of(page):
    return json.loads(values_of(page, COMPARE)["x"])


def test_a_first_merge_compares_five_ratios_and_saves_the_one_that_was_clicked(page, server, schemas, with_miniature):
    page.evaluate("app.refreshComboInNodes()")
    changes = miniature.SAMPLER | {"width": SIDE, "height": SIDE, "Prompt.text": "a red circle on white"}
    changes |= {"Model A.model_name": miniature.MODELS["base"], "Model B.model_name": miniature.MODELS["striped"]}
    changes |= {"encoder_name": miniature.ENCODER, "vae_name": miniature.VAE, "filename_prefix": f"{page.label}/mine"}
    load(page, example("Merge and save", schemas, changes))
    folder = server.base / "output/diffusion_models" / page.label
    run(page)
    cells = page.locator(".weightloom-cell")
    expect(cells.locator(".weightloom-name")).to_have_text([f"ratio: {ratio}" for ratio in (0, 0.25, 0.5, 0.75, 1)])
    expect(cells.locator("img")).to_have_count(5)
    expect(cells.last).to_contain_text("% from the first")
    expect(page.get_by_text("Not saved. Press Save")).to_be_visible()
    assert not folder.exists()
    files = cell_files(cells.locator("img"), server)
    seen = [look_at(read_picture(files[index])) for index in (0, 4)]
    assert [(one.subject.prompt, one.is_striped) for one in seen] == [
        (changes["Prompt.text"], s) for s in (False, True)
    ]

    expect(page.locator(".weightloom-cell[aria-pressed=true]")).to_contain_text("ratio: 0.5")
    for index, ratio in ((3, 0.75), (1, 0.25)):
        cells.nth(index).click()
        assert values_of(page, "WeightloomMerge")["ratio"] == ratio
    press(page, "Control+z")
    expect(page.locator(".weightloom-cell[aria-pressed=true]")).to_contain_text("ratio: 0.75")
    expect(page.locator(".weightloom-stale .weightloom-grid")).to_have_count(0)

    job = press_save(page)
    expect(page.locator(".weightloom-report", has_text="Saved mine_00001_")).to_contain_text(
        "needs Weightloom's loader"
    )
    ran = server.request(f"/history/{job['prompt_id']}")[job["prompt_id"]]["outputs"]
    assert not any("comparison" in str(output) and "." in key for key, output in ran.items())
    screenshot(page, "First merge")
    press_save(page)
    expect(page.get_by_text("Already saved as mine_00001_")).to_be_visible()
    (saved,) = folder.iterdir()
    assert '"ratio":0.75' in metadata_of(saved)["weightloom.recipe"].replace(" ", "")
    assert values_of(page, "WeightloomSaveModel")["save_when"] == "I press Save"


def test_axes_are_chosen_from_a_list_and_ranges_and_presets_fill_them(page, schemas):
    workflow = example(
        "Anima with LoRAs", schemas, CHANGES["Anima with LoRAs"] | {"loras": lora_rows("anima.safetensors")}
    )
    load(page, workflow)
    page.evaluate(
        """() => {
            const node = Object.assign(LiteGraph.createNode("WeightloomCompare"), { pos: [600, 200] });
            app.graph.add(node);
            app.graph.nodes.find(({ type }) => type === "VAEDecode").connect(0, node, 0);
        }"""
    )
    across, values = page.get_by_label("Across"), page.locator(".weightloom-axis").first.get_by_label("Values")
    expect(across.locator("optgroup").first.locator("option").first).to_have_text("anima: strength")
    across.select_option(label="anima: strength")
    expect(values).to_have_value("0 to 1 in 5 steps")
    values.fill("\u22121 to 0 in 3 steps, 2.5")
    values.press("Enter")
    assert x_of(page) == {"node": "2", "input": "loras", "row": 0, "field": "strength", "values": [-1, -0.5, 0, 2.5]}
    values.fill("a few")
    values.press("Enter")
    expect(page.get_by_text("Type numbers such as")).to_be_visible()

    across.select_option(label="anima: keep only each group of blocks")
    groups = ["0", "1"]  # the LoRA has no layer in the others
    expect(values).to_have_value("\n".join(['""', *(f"all=0, {group}=1" for group in groups)]))
    across.select_option(label="anima: turn off each group of blocks")
    expect(values).to_have_value("\n".join(['""', *(f"{group}=0" for group in groups)]))
    values.fill('""\n1=0')
    values.blur()

    page.get_by_label("Down").select_option(label="KSampler #11: sampler_name")
    page.get_by_label("Add a value").click()
    page.keyboard.type("ddim\n")
    run(page)
    expect(page.locator(".weightloom-cell img")).to_have_count(4)
    screenshot(page, "Two axes")
    page.locator(".weightloom-cell").last.click()
    assert json.loads(values_of(page, "WeightloomLoras")["loras"])[0]["block_weights"] == "1=0"
    assert values_of(page, "KSampler")["sampler_name"] == "ddim"
    edit(page, 11, steps=3)
    expect(page.locator(".weightloom-stale .weightloom-grid")).to_have_count(1)

    values.fill("0=0\n9=0")
    values.blur()
    run(page, "execution_error")
    error = page.locator(".weightloom-problem", has_text="It failed at block_weights: 9=0")
    expect(error).to_contain_text("this model has blocks 0-1")
    expect(page.locator(".weightloom-cell:enabled img")).to_have_count(2)
    expect(page.locator(".weightloom-cell:disabled")).to_have_count(2)
    page.keyboard.press("Escape")
    values.fill("0=0\n1=0")
    values.blur()
    expect(error).to_have_count(0)
    expect(page.locator(".weightloom-stale .weightloom-cell img")).to_have_count(2)


def test_in_a_subgraph_and_with_a_seed_that_has_moved_on(page):
    build(
        page,
        ("EmptyImage", [100, 200], {"width": 16, "height": 16}),
        ("ImageAddNoise", [500, 200], {"image": (0, 0), "seed": 5, "control_after_generate": "increment"}),
        (COMPARE, [900, 200], {"image": (1, 0)}),
    )
    page.get_by_label("Across").select_option(label="Empty Image #1: color")
    page.get_by_label("Values").fill("1 to 3")
    page.keyboard.press("Enter")
    page.evaluate(
        """() => {
            const { subgraph, node } = app.graph.convertToSubgraph(new Set(app.graph.nodes));
            app.canvas.openSubgraph(subgraph, node);
        }"""
    )
    run(page)
    expect(page.locator(".weightloom-cell img:visible")).to_have_count(3)
    assert values_of(page, "ImageAddNoise")["seed"] == 6
    page.locator(".weightloom-cell:visible").last.click()
    assert (values_of(page, "EmptyImage")["color"], values_of(page, "ImageAddNoise")["seed"]) == (3, 5)


CELLS = ".weightloom-cell:visible"


def type_values(page, text):
    page.get_by_label("Values").fill(text)
    page.keyboard.press("Enter")


def test_values_are_shown_as_they_were_understood_and_a_click_keeps_every_digit(page):
    build(
        page,
        ("EmptyImage", [100, 200], {"width": 16, "height": 16}),
        ("AddToImage", [500, 200], {"image": (0, 0)}),
        (COMPARE, [900, 200], {"image": (1, 0)}),
    )
    page.get_by_label("Across").select_option(label="AddToImage #2: value")
    type_values(page, "1,2, 3")
    expect(page.get_by_text("1,2 could be one number or two")).to_be_visible()
    assert "could be one number or two" in str(run(page, "refused"))
    page.keyboard.press("Escape")
    type_values(page, "0,5 to 1 in 5 steps")
    expect(page.locator(".weightloom-understood")).to_have_text("0.5, 0.625, 0.75, 0.875, 1")
    for _ in range(2):  # the second is from the cache
        load(page, prompt_of(page)["workflow"])
        expect(page.locator(CELLS)).to_have_count(0)
        run(page)
        expect(page.locator(f"{CELLS} img")).to_have_count(5)
    page.locator(CELLS).nth(1).click()
    expect(page.locator(".weightloom-cell[aria-pressed=true]")).to_contain_text("value: 0.625")
    assert values_of(page, "AddToImage")["value"] == 0.625
    if "vue" in page.label:
        expect(page.locator('[data-node-id="2"] input')).to_have_value("0.625")
    else:
        assert page.evaluate("app.graph.getNodeById(2).widgets[0]._displayValue") == "0.625"


@pytest.mark.parametrize(
    ("text", "whole", "expected"),
    [
        ("1,2,3", False, [1, 2, 3]),
        ("4,6, 8,10", True, [4, 6, 8, 10]),
        ("4,6, 8,10", False, "4,6 could be one number or two"),
        ("0,5", False, "0,5 could be"),
        ("0,25; 0,5", False, [0.25, 0.5]),
        ("0.5,1, 2", False, [0.5, 1, 2]),
        ("1,000", True, "without commas"),
        ("1125899906842620 to 1125899906842630 in 4 steps", True, [1125899906842620 + n for n in (0, 3, 7, 10)]),
        ("9223372036854775809", True, "cannot hold every digit"),
        ("0.1234567 to 0.2234567 in 3 steps", False, [0.1234567, 0.1734567, 0.2234567]),
        ("0x10", True, "Type numbers"),
    ],
)
def test_numbers_are_read_as_typed_or_refused(text, whole, expected, page):
    found = page.evaluate(
        """async ([text, whole]) => {
            const { readNumbers } = await import("/extensions/ComfyUI-Weightloom/numbers.js");
            try { return readNumbers(text, whole); } catch (error) { return error.message; }
        }""",
        [text, whole],
    )
    assert expected in found if isinstance(expected, str) else found == expected


def test_an_axis_follows_its_row_and_says_when_that_has_gone(page):
    def rows():
        return [(row["name"], row.get("strength")) for row in json.loads(values_of(page, "WeightloomLoras")["loras"])]

    names = ("anima.safetensors", "anima_small.safetensors")
    build(
        page,
        ("WeightloomLoras", [50, 200], {"loras": lora_rows(*names)}),
        ("DrawText", [500, 200], {"text": (0, 3)}),
        (COMPARE, [950, 200], {"image": (1, 0), "x": axis(1, "loras", [0.25, 0.5], row=1, field="strength")}),
    )
    load(page, prompt_of(page)["workflow"])  # as a workflow of an earlier release
    run(page)
    expect(page.locator(f"{CELLS} img")).to_have_count(2)
    page.locator(".weightloom-grip").last.press("ArrowUp")
    assert x_of(page)["row"] == 0
    page.locator(CELLS).last.click()
    assert rows() == [(names[1], 0.5), (names[0], None)]
    page.get_by_label("Remove", exact=True).first.click()
    expect(page.get_by_text("The row that it varied has been removed")).to_be_visible()
    assert "has been removed" in str(run(page, "refused"))
    page.keyboard.press("Escape")


def test_an_axis_keeps_its_node_through_unpacking_and_pasting(page):
    build(
        page,
        ("EmptyImage", [100, 150], {"color": 1}),
        ("EmptyImage", [100, 450], {"color": 2}),
        ("ImageBatch", [500, 200], {"image1": (0, 0), "image2": (1, 0)}),
        (COMPARE, [900, 200], {"image": (2, 0)}),
    )
    page.get_by_label("Across").select_option(label="Empty Image #2: width")
    expect(page.get_by_label("Values")).to_be_visible()
    page.evaluate(
        """() => {
            app.graph.unpackSubgraph(app.graph.convertToSubgraph(new Set(app.graph.nodes)).node);
            app.canvas.copyToClipboard(app.graph.nodes);
            app.canvas.pasteFromClipboard({ position: [100, 700] });
        }"""
    )
    prompt = prompt_of(page)["output"]
    compares = [one["inputs"] for one in prompt.values() if one["class_type"] == COMPARE]
    assert len(compares) == 2
    for inputs in compares:
        assert json.loads(inputs["x"])["node"] == prompt[inputs["image"][0]]["inputs"]["image2"][0] != "2"


def test_words_of_a_prompt_are_replaced_and_its_choices_are_drawn(page):
    build(page, ("DrawText", [100, 200], {"text": "a fox in the snow"}), (COMPARE, [700, 200], {"image": (0, 0)}))
    page.get_by_label("Across").select_option(label="DrawText #1: replace words in text")
    page.get_by_label("Words to replace").fill("fox")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Values")).to_have_value("fox")
    page.get_by_label("Values").fill("fox\n{cat|cat}\nowl")
    page.get_by_label("Values").blur()
    run(page)
    expect(page.locator(f"{CELLS} .weightloom-name")).to_have_text(["fox", "cat", "owl"])
    for index, animal in ((1, "cat"), (2, "owl")):
        page.locator(CELLS).nth(index).click()
        expect(page.locator(".weightloom-cell[aria-pressed=true]")).to_contain_text(animal)
        assert (values_of(page, "DrawText")["text"], x_of(page)["find"]) == (f"a {animal} in the snow", animal)
    expect(page.locator(".weightloom-stale")).to_have_count(0)


def test_another_packs_row_is_varied_wherever_it_has_moved(page):
    build(page, ("RowLoader", [100, 200], {}), (COMPARE, [700, 200], {"image": (0, 0)}))
    page.evaluate(
        """() => ["anima", "anima_small"].forEach((name, index) => app.graph.getNodeById(1).addCustomWidget({
            name: `lora_${index + 1}`, type: "custom", options: {}, draw() {},
            value: { on: true, lora: `${name}.safetensors`, strength: 1, strengthTwo: null },
        }))"""
    )
    page.get_by_label("Across").select_option(label="anima_small: strength")
    expect(page.get_by_label("Values")).to_be_visible()
    page.evaluate("() => { const [a, b] = app.graph.getNodeById(1).widgets; [a.value, b.value] = [b.value, a.value] }")
    run(page)
    page.locator(f"{CELLS}:enabled").nth(1).click()
    row = values_of(page, "RowLoader")["lora_1"]
    assert (row["lora"], row["strength"]) == ("anima_small.safetensors", 0.25)


def test_a_grid_is_out_of_date_once_a_file_behind_it_changes_or_comfyui_restarts(page, server):
    def put(name, red):
        Image.new("RGB", (8, 8), (red, 0, 0)).save(server.base / "input" / name)

    put("left.png", 1), put("right.png", 2)
    x = axis(1, "image", ["left.png", "right.png"])
    build(page, ("LoadImage", [100, 200], {"image": "left.png"}), (COMPARE, [700, 200], {"image": (0, 0), "x": x}))
    run(page)
    expect(page.locator(f"{CELLS} img")).to_have_count(2)
    put("right.png", 3)
    page.evaluate("window.dispatchEvent(new Event('focus'))")
    expect(page.get_by_text("Out of date: right.png has been changed")).to_be_visible()
    run(page)
    expect(page.locator(".weightloom-stale")).to_have_count(0)
    page.route("**/weightloom/changed*", lambda route: route.fulfill(body="null"), times=1)
    page.evaluate("app.api.dispatchCustomEvent('reconnected')")
    expect(page.get_by_text("Out of date: ComfyUI has been restarted")).to_be_visible()


def test_only_settings_with_an_effect_are_offered_and_a_click_restores_a_merges_seed(page, schemas):
    load(page, example("Merge and save", schemas, CHANGES["Merge and save"]))
    offered = page.get_by_label("Across").locator("option")
    expect(offered.filter(has_text=": precision")).to_have_count(2)  # Model A's and the text encoder's
    expect(offered.filter(has_text="Model B #").filter(has_text="precision")).to_have_count(0)
    page.get_by_label("Across").select_option(label="Merge Models #4: turn off each group of blocks")
    texts = [f"llm_adapter=0, {group}=0" for group in ("0", "1", "embedders", "final_layer")]
    expect(page.get_by_label("Values")).to_have_value("\n".join(["llm_adapter=0", *texts]))

    page.evaluate(
        """() => {
            const [a, b, merge] = [2, 3, 4].map((id) => app.graph.getNodeById(id));
            const many = LiteGraph.createNode("WeightloomMergeMany");
            app.graph.add(many);
            many.widgets.find(({ name }) => name === "method").value = "dare";
            b.connect(0, many, 0);
            b.connect(0, many, 1);
            a.connect(0, many, many.findInputSlot("base_model"));
            many.connect(0, merge, merge.findInputSlot("model_b"));
        }"""
    )
    page.get_by_label("Across").select_option(label="Merge Models #4: method")
    seed = values_of(page, "WeightloomMergeMany")["seed"]
    run(page)
    page.evaluate("""() => void app.graph.nodes.at(-1).widgets.find(({ name }) => name === "seed").value++""")
    page.locator(f"{CELLS}:enabled").first.click()
    assert values_of(page, "WeightloomMergeMany")["seed"] == seed


def drawing_with_the_miniature(rows):
    sampler = {"model": (2, 0), "positive": (4, 0), "negative": (4, 0), "latent_image": (5, 0), **miniature.SAMPLER}
    return (
        ("WeightloomAnimaLoader", [2000, 100], {"model_name": miniature.MODELS["base"]}),
        ("WeightloomLoras", [80, 150], {"loras": rows}),
        ("WeightloomApplyLoras", [2000, 400], {"model": (0, 0), "lora_stack": (1, 0)}),
        ("WeightloomQwen3Loader", [2000, 700], {"encoder_name": miniature.ENCODER}),
        ("CLIPTextEncode", [2400, 100], {"clip": (3, 0), "text": "a red circle on white"}),
        ("EmptyLatentImage", [2400, 400], {"width": SIDE, "height": SIDE}),
        ("KSampler", [2400, 700], sampler),
        ("WeightloomVAELoader", [2800, 100], {"vae_name": miniature.VAE}),
        ("VAEDecode", [2800, 400], {"samples": (6, 0), "vae": (7, 0)}),
        (COMPARE, [560, 150], {"image": (8, 0)}),
    )


def test_compare_shows_the_outline_lora_ending_at_five_points(page, server, with_miniature):
    page.evaluate("app.refreshComboInNodes()")
    build(page, *drawing_with_the_miniature(lora_rows(miniature.LORA, end=0.6)))
    page.evaluate("app.graph.getNodeById(10).setSize([760, 300])")
    page.get_by_label("Across").select_option(label="miniature_outline: end")
    expect(page.get_by_label("Values")).to_have_value("0.2 to 1 in 5 steps")
    run(page)
    images = page.locator(f"{CELLS} img")
    expect(images).to_have_count(5)
    screenshot(page, "Ranges")
    pictures = [read_picture(file) for file in cell_files(images, server)]
    apart = [float((picture - pictures[-1]).abs().mean()) for picture in pictures]
    assert apart == sorted(set(apart), reverse=True)  # the later it ends, the nearer to the whole LoRA
    assert [look_at(pictures[index]).is_outline for index in (0, 4)] == [False, True]


def test_a_rows_steps_are_varied_and_a_click_sets_them(page, schemas):
    changes = CHANGES["Anima with LoRAs"] | {"loras": lora_rows("anima.safetensors", start_at_step=1), "steps": 3}
    load(page, example("Anima with LoRAs", schemas, changes))
    page.evaluate(
        """() => {
            const node = Object.assign(LiteGraph.createNode("WeightloomCompare"), { pos: [600, 200] });
            app.graph.add(node);
            app.graph.nodes.find(({ type }) => type === "VAEDecode").connect(0, node, 0);
        }"""
    )
    across = page.get_by_label("Across")
    across.select_option(label="anima: end at step")
    expect(across.get_by_role("option", name="anima: end", exact=True)).to_have_count(0)  # it has the other kind
    page.locator(".weightloom-axis").first.get_by_label("Values").fill("2 to 3")
    page.keyboard.press("Enter")
    run(page)
    cells = page.locator(".weightloom-cell")
    expect(cells.last).to_contain_text("% from the first")
    cells.first.click()
    assert json.loads(values_of(page, "WeightloomLoras")["loras"])[0]["end_at_step"] == 2
    expect(page.locator(".weightloom-row")).to_contain_text("Last time it acted in step 2 of 3.")


def test_one_run_shows_which_of_five_loras_are_fighting(page, server, with_miniature):
    folder, outline = server.base / "models/loras/five", server.base / "models/loras" / miniature.LORA
    folder.mkdir(exist_ok=True)
    if not (folder / "filled.safetensors").exists():
        weightloom.save_lora([(outline, -1)], folder / "filled.safetensors")
        for seed, name in enumerate(("grain", "light", "linen")):
            write(folder / f"{name}.safetensors", random_lora({"blocks.0.self_attn.q_proj": (256, 256)}, seed=seed))
    names = ["five/grain.safetensors", miniature.LORA, *(f"five/{n}.safetensors" for n in ("light", "filled", "linen"))]
    page.evaluate("app.refreshComboInNodes()")
    build(page, *drawing_with_the_miniature(lora_rows(*names)))
    page.get_by_label("Across").select_option(label="LoRAs #2: turn off each LoRA")
    run(page)
    labels = [
        "all of them",
        *(f"without {name}" for name in ("grain", "miniature_outline", "light", "filled", "linen")),
    ]
    expect(page.locator(f"{CELLS} .weightloom-name")).to_have_text(labels)
    apart = [float(re.search(r"([0-9.]+)% from", text)[1]) for text in page.locator(CELLS).all_inner_texts()[1:]]
    assert min(apart[1], apart[3]) > 5 * max(apart[0], apart[2], apart[4])

    page.locator(".weightloom-grip").last.press("ArrowUp")
    for cell, off in ((4, "filled"), (1, "grain")):
        page.locator(CELLS).nth(cell).click()
        expect(page.locator(".weightloom-cell[aria-pressed=true]")).to_contain_text(f"without {off}")
        rows = json.loads(values_of(page, "WeightloomLoras")["loras"])
        assert [row["name"] for row in rows if not row["on"]] == [f"five/{off}.safetensors"]

    page.get_by_label("Across").select_option(label="LoRAs #2: only each LoRA")
    run(page)
    expect(page.locator(f"{CELLS} .weightloom-name").first).to_have_text("none of them")
    seen = [look_at(read_picture(file)) for file in cell_files(page.locator(f"{CELLS} img"), server)]
    assert [bool(one and one.is_outline) for one in seen] == [False, True, False, False, False]
