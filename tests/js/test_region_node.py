"""LoRAs in a Region, and its template, in the real frontend."""

import pytest
from playwright.sync_api import expect
from support import miniature
from support.browser import build, edit, load, prompt_of, run, screenshot, settle
from support.pictures import psnr, read_picture
from support.prompts import CHANGES
from support.shapes import SIDE, stripes
from workflows import example, lora_rows, node

import weightloom

STYLES = {"Left": "outline", "Right": "striped"}
SUBJECT = "a red circle on white"


@pytest.fixture(scope="module")
def styles(base, with_miniature):
    """A LoRA of each fine-tune, under names that the stock hooks take too."""
    models, names = (
        base / "models/diffusion_models",
        {side: f"miniature_{style}_32.safetensors" for side, style in STYLES.items()},
    )
    for side, style in STYLES.items():
        tuned, plain = (models / miniature.MODELS[one] for one in (style, "base"))
        weightloom.extract_lora(tuned, plain, base / "models/loras" / names[side], rank=32)
    yield names
    for name in names.values():
        (base / "models/loras" / name).unlink()


def two_characters(schemas, styles, precision):
    changes = miniature.SAMPLER | {
        "width": SIDE,
        "height": SIDE,
        "CLIPTextEncode.text": SUBJECT,
        "WeightloomAnimaLoader.precision": precision,
    }
    changes |= {"model_name": miniature.MODELS["base"], "encoder_name": miniature.ENCODER, "vae_name": miniature.VAE}
    return example(
        "Two characters", schemas, changes | {f"{side} LoRAs.loras": lora_rows(name) for side, name in styles.items()}
    )


def picture_of(server, outputs):
    (image,) = (image for output in outputs.values() for image in output.get("images", ()))
    return read_picture(server.base / "output" / image["filename"])


def with_stock_hooks(prompt, styles):
    """The template's prompt, with the sampler on the loader's model and on hooked prompts that have the same masks."""
    ids = {entry["_meta"]["title"]: key for key, entry in prompt.items()}
    prompt, inputs = dict(prompt), prompt[ids["Left region"]]["inputs"]
    for side, name in styles.items():
        prompt[f"{side} hook"] = node("CreateHookLoraModelOnly", lora_name=name, strength_model=1.0)
        prompt[side] = node(
            "PairConditioningSetProperties",
            **{"positive_NEW": [ids[f"{side} prompt"], 0], "negative_NEW": inputs["negative"], "strength": 1.0},
            **{"set_cond_area": "default", "mask": [ids[f"{side} region"], 3], "hooks": [f"{side} hook", 0]},
        )
    prompt["both"] = node("ConditioningCombine", conditioning_1=["Left", 0], conditioning_2=["Right", 0])
    hooked = {"model": inputs["model"], "positive": ["both", 0], "negative": inputs["negative"]}
    prompt[ids["KSampler"]] = node("KSampler", **prompt[ids["KSampler"]]["inputs"] | hooked)
    return prompt


def test_the_template_draws_an_outline_on_the_left_and_stripes_on_the_right(page, server, schemas, styles):
    page.evaluate("app.refreshComboInNodes()")
    load(page, two_characters(schemas, styles, "int8"))
    job = run(page)["prompt_id"]
    expect(page.get_by_text("Region 2 · right half · 1 LoRA")).to_be_visible()
    screenshot(page, "Two characters drawn")
    picture = picture_of(server, server.wait(job))
    is_red = picture[0] - picture[2] > 0.3
    middle, ground = is_red[SIDE // 2], picture.mean(dim=0)[:, [2, -3]]
    assert not middle[24:29].any() and middle[:24].any() and middle[35:40].all()
    left, right = ground[~stripes()].mean(dim=0) - ground[stripes()].mean(dim=0)
    assert abs(left) < 0.05 and right > 0.25

    load(page, two_characters(schemas, styles, "keep"))
    ours = picture_of(server, server.wait(run(page)["prompt_id"]))
    stock = picture_of(server, server.run(with_stock_hooks(prompt_of(page)["output"], styles)))
    assert (ours - stock).abs().max() < 1.5 / 255 and psnr(picture[None], ours[None]) > 30


def painted(page, index):
    """How opaque the left, middle and right of a node's small picture are, and whether each is more blue than red."""
    settle(page)
    pixels = (
        page.get_by_role("img", name="The regions")
        .nth(index)
        .evaluate("(canvas) => [8, 36, 64].map((x) => [...canvas.getContext('2d').getImageData(x, 36, 1, 1).data])")
    )
    return [(round(alpha / 255, 1), blue > red) for red, _, blue, alpha in pixels]


def test_a_region_shows_its_place_and_the_earlier_ones_and_its_row_whether_it_fits_before_any_run(page):
    prompts = {"positive": (1, 0), "negative": (1, 0)}
    build(
        page,
        ("WeightloomAnimaLoader", [100, 150], {"model_name": "anima.safetensors"}),
        ("FixedPrompt", [100, 400], {}),
        ("WeightloomLoras", [100, 550], {"loras": lora_rows("anima.safetensors", "z_image.safetensors")}),
        ("WeightloomRegion", [560, 150], {"model": (0, 0), "lora_stack": (2, 0), "place": "left third"} | prompts),
        (
            "WeightloomRegion",
            [960, 150],
            {"model": (3, 0), "positive": (3, 1), "negative": (3, 2), "lora_stack": (2, 0)},
        ),
        ("SolidMask", [560, 600], {"value": 0.45}),
        ("PreviewAny", [1360, 150], {"source": (4, 3)}),
    )
    expect(page.locator(".weightloom-facts b")).to_have_text(["fits", "will not load"])
    edit(page, 5, place="right third")
    assert painted(page, 0) == [(0.9, True), (0, False), (0, False)]
    assert painted(page, 1) == [(0.5, True), (0, False), (0.9, False)]

    edit(page, 3, loras="[]")
    page.evaluate("app.graph.getNodeById(6).connect(0, app.graph.getNodeById(5), 'mask')")
    expect(page.get_by_text("2: its mask, shown after a run")).to_be_visible()
    run(page)
    expect(page.get_by_text("2: its mask", exact=True)).to_be_visible()
    assert painted(page, 1)[1:] == [(0.4, False)] * 2


def test_compare_varies_a_regions_loras_and_feather(page, schemas):
    load(page, example("Two characters", schemas, CHANGES["Two characters"] | {"Right LoRAs.loras": "[]"}))
    page.evaluate(
        """() => {
            const node = Object.assign(LiteGraph.createNode("WeightloomCompare"), { pos: [1300, 100] });
            app.graph.add(node);
            app.graph.nodes.find(({ type }) => type === "VAEDecode").connect(0, node, 0);
        }"""
    )
    page.get_by_label("Across").select_option(label="Left region #9: feather")
    page.get_by_label("Down").select_option(label="anima: off and on")
    page.locator(".weightloom-axis").first.get_by_label("Values").fill("0, 0.5")
    page.keyboard.press("Enter")
    run(page)
    cells = page.locator(".weightloom-cell")
    expect(cells.locator("img")).to_have_count(4)
    expect(cells.filter(has_text="% from the first")).to_have_count(3)
    cells.nth(1).dispatch_event("click")  # another node covers it
    assert prompt_of(page)["output"]["9"]["inputs"]["feather"] == 0.5
