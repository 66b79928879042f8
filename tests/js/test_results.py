"""What a panel shows stays until it is untrue: through seeds, runs, refusals and clicks."""

import base64
import io
import json

import pytest
from PIL import Image
from playwright.sync_api import expect
from support.browser import build, cell_files, close_toast, edit, press_save, run, settle, values_of
from support.files import metadata_of
from support.pictures import read_picture
from workflows import axis, lora_rows

COMPARE = "WeightloomCompare"
CELLS = ".weightloom-cell:visible"
FLAT = ("EmptyImage", [50, 150], {"width": 16, "height": 16, "color": 0x808080})
NOISY = ("ImageAddNoise", [400, 150], {"image": (0, 0), "seed": 5, "control_after_generate": "randomize"})


def test_a_rolled_seed_is_no_change_a_typed_one_is_and_a_click_restores_it_after_a_cached_run(page):
    build(page, FLAT, NOISY, (COMPARE, [800, 150], {"image": (1, 0), "x": axis(2, "strength", [0.1, 0.2])}))
    for _ in range(3):  # the last is from the cache
        run(page)
        expect(page.locator(f"{CELLS} img")).to_have_count(2)
        settle(page)
        assert values_of(page, "ImageAddNoise")["seed"] != 5
        expect(page.locator(".weightloom-stale")).to_have_count(0)
        page.locator(CELLS).last.click()
        assert values_of(page, "ImageAddNoise")["seed"] == 5
    edit(page, 2, seed=6)
    expect(page.locator(".weightloom-stale .weightloom-grid")).to_have_count(1)

    page.get_by_label("Values").fill("7")
    page.keyboard.press("Enter")
    run(page, "refused")
    page.keyboard.press("Escape")
    expect(page.locator(".weightloom-report .weightloom-problem")).to_contain_text("does not take")
    expect(page.locator(f"{CELLS} img")).to_have_count(2)


def test_save_stores_the_picture_that_was_seen_and_a_run_says_whether_it_is_saved(page, server):
    name = f"seen {page.label}"
    settings = {"filename_prefix": name, "save_when": "I press Save"}
    build(
        page,
        FLAT,
        NOISY,
        ("SaveImage", [400, 600], {"images": (1, 0), "filename_prefix": name}),
        ("WeightloomModelCard", [800, 150], {"thumbnail": (1, 0)}),
        ("WeightloomLoras", [50, 400], {"loras": lora_rows("anima_small.safetensors")}),
        ("WeightloomSaveLora", [1300, 150], {"lora_stack": (4, 0), "card": (3, 0), **settings}),
    )
    run(page)
    expect(page.get_by_text("Not saved. Press Save")).to_be_visible()
    rolled = values_of(page, "ImageAddNoise")["seed"]
    press_save(page)
    report = page.locator(".weightloom-run", has_text=f"{name}_00001_")
    expect(report).to_contain_text("Saved")
    settle(page)
    assert values_of(page, "ImageAddNoise")["seed"] == rolled and "Out of date" not in report.inner_text()
    (saved,), (picture,) = server.base.glob(f"output/loras/{name}*"), server.base.glob(f"output/{name}*")
    thumbnail = metadata_of(saved)["modelspec.thumbnail"]
    assert report.locator("img").get_attribute("src") == thumbnail
    stored = read_picture(io.BytesIO(base64.b64decode(thumbnail.partition(",")[2])))
    seen = read_picture(picture)
    assert (stored.mean(0) - seen.mean(0)).abs().mean() < 0.5 * seen.mean(0).std()  # JPEG keeps little of its colour

    run(page)
    expect(report).to_contain_text("Already saved")
    settle(page)
    assert "Out of date" not in report.inner_text() and report.locator("img").get_attribute("src") == thumbnail
    edit(page, 6, rank=1)
    run(page)
    expect(page.get_by_text("Not saved. Press Save")).to_be_visible()
    edit(page, 6, save_when="every run", max_size_mb=0.001)
    run(page, "execution_error")
    page.keyboard.press("Escape")
    settle(page)
    expect(page.locator(".weightloom-report .weightloom-problem")).to_be_visible()


def replacing(page, text, words, values):
    build(page, ("DrawText", [100, 200], {"text": text}), (COMPARE, [700, 200], {"image": (0, 0)}))
    page.get_by_label("Across").select_option(label="DrawText #1: replace words in text")
    page.get_by_label("Words to replace").click()
    page.keyboard.type(words)
    page.keyboard.press("Tab")
    settle(page)
    expect(page.get_by_label("Values")).to_be_focused()
    page.keyboard.press("Control+End")
    page.keyboard.type("".join(f"\n{value}" for value in values))
    page.get_by_label("Values").blur()


def test_whole_words_are_replaced_and_a_click_changes_only_where_the_axis_did(page, server):
    def click(label):
        page.locator(CELLS).filter(has=page.get_by_text(label, exact=True)).click()
        expect(page.locator(".weightloom-cell[aria-pressed=true]")).to_contain_text(label)
        return values_of(page, "DrawText")["text"]

    def grid():
        run(page)
        settle(page)
        return [Image.open(file).tobytes() for file in cell_files(page.locator(f"{CELLS} img"), server)]

    replacing(page, "a red circle on white, centered", "red ", ["white", '""'])
    first = grid()
    assert len(set(first)) == 3
    for label, word in (("white", "white"), ("(empty)", ""), ("red", "red")):
        assert click(label) == f"a {word} circle on white, centered"
        expect(page.locator(".weightloom-stale")).to_have_count(0)
        assert grid() == first
    click("white")
    edit(page, 1, text="now a white circle on white, centered")
    assert click("red") == "now a red circle on white, centered"


@pytest.mark.parametrize(
    ("text", "words", "expected"),
    [
        ("red, centered (red:1.2) reddish", "red", "X, centered (X:1.2) reddish"),
        ("一只红色的猫和red猫", "红色", "一只X的猫和red猫"),
        ("一只red猫", "red", "一只X猫"),
        ("café caf кот котёл", "caf", "café X кот котёл"),
        ("кот котёл", "кот", "X котёл"),
    ],
)
def test_words_are_whole_in_scripts_that_have_spaces(text, words, expected, page):
    script = """async ([text, find]) =>
        (await import("/extensions/ComfyUI-Weightloom/words.js")).replaceWords(text, [[{ find }, "X"]]).text"""
    assert page.evaluate(script, [text, words]) == expected


def test_rows_are_told_apart_values_fit_the_range_and_an_old_grid_sets_no_other_lora(page):
    rows = json.dumps([{"name": "anima.safetensors", "end": 0.5}, {"name": "anima.safetensors", "start": 0.5}])
    text = ("DrawText", [500, 200], {"text": (0, 3)})
    build(page, ("WeightloomLoras", [50, 200], {"loras": rows}), text, (COMPARE, [950, 200], {"image": (1, 0)}))
    for label, values in (
        ("anima (row 1): start", "0 to 0.4 in 5 steps"),
        ("anima (row 2): end", "0.6 to 1 in 5 steps"),
    ):
        page.get_by_label("Across").select_option(label=label)
        expect(page.get_by_label("Values")).to_have_value(values)
    run(page)
    expect(page.locator(f"{CELLS} img")).to_have_count(5)
    page.get_by_label("Choose another LoRA").last.click()
    page.locator(".weightloom-picker").get_by_label("anima_small.safetensors", exact=True).click()
    before = values_of(page, "WeightloomLoras")
    page.locator(CELLS).first.click()
    close_toast(page, "This picture was drawn with another LoRA")
    assert values_of(page, "WeightloomLoras") == before


def test_a_strength_with_a_nested_name_is_offered_a_range(page):
    build(page, FLAT, ("NestedInputs", [400, 150], {"image": (0, 0)}), (COMPARE, [800, 150], {"image": (1, 0)}))
    page.get_by_label("Across").select_option(label="NestedInputs #2: loras.0.strength")
    expect(page.get_by_label("Values")).to_have_value("0 to 1 in 5 steps")
    run(page)
    expect(page.locator(f"{CELLS} img")).to_have_count(5)


def test_a_long_label_leaves_the_pictures_level(page):
    x = axis(1, "text", ["fox", "a great many other words than fit on one line " * 3, "owl"])
    build(page, ("DrawText", [100, 200], {"text": "fox"}), (COMPARE, [700, 200], {"image": (0, 0), "x": x}))
    run(page)
    expect(page.locator(f"{CELLS} img")).to_have_count(3)
    settle(page)
    assert len({round(image.bounding_box()["y"]) for image in page.locator(f"{CELLS} img").all()}) == 1
