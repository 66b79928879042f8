"""Compare and the Save button in the real frontend."""

import json

from playwright.sync_api import expect
from support import miniature
from support.browser import build, edit, load, press, press_save, run, screenshot, values_of
from support.files import metadata_of
from support.pictures import look_at, read_picture
from support.prompts import CHANGES
from support.shapes import SIDE
from workflows import example, lora_rows

COMPARE = "WeightloomCompare"


def x_of(page):
    return json.loads(values_of(page, COMPARE)["x"])


def test_a_first_merge_compares_five_ratios_and_saves_the_one_that_was_clicked(page, server, schemas):
    if not (server.base / "models/vae" / miniature.VAE).exists():
        miniature.install(server.base / "models")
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
    expect(page.get_by_text("Not saved by a run. Press Save")).to_be_visible()
    assert not folder.exists()
    files = [image.get_attribute("src").split("filename=")[1].split("&")[0] for image in cells.locator("img").all()]
    seen = [look_at(read_picture(server.base / "temp/weightloom" / files[index])) for index in (0, 4)]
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
    expect(page.locator(".weightloom-report", has_text="Saved mine_00001_")).to_contain_text("not right for ComfyUI")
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
    values.fill("\u22121 to 0 in 3 steps, 2,5")
    values.press("Enter")
    assert x_of(page) == {"node": "2", "input": "loras", "row": 0, "field": "strength", "values": [-1, -0.5, 0, 2.5]}
    values.fill("a few")
    values.press("Enter")
    expect(page.get_by_text("Type numbers such as")).to_be_visible()

    across.select_option(label="anima: keep only each group of blocks")
    groups = ["0", "1", "embedders", "final_layer", "llm_adapter"]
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
    expect(page.locator(".weightloom-warning", has_text="this model has blocks 0-1")).to_be_visible()
    expect(page.locator(".weightloom-cell img")).to_have_count(2)
    page.keyboard.press("Escape")
    edit(page, 2, loras="[]")
    expect(page.get_by_text("no longer leads to the picture")).to_be_visible()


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
