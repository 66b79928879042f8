"""The Save button, and reports from lists and loops, in the real frontend."""

import json

import pytest
from playwright.sync_api import expect
from support.browser import build, edit, press_save, prompt_of, run
from support.files import metadata_of

MODEL_A = ("WeightloomAnimaLoader", [50, 150], {"model_name": "anima.safetensors"})
MODEL_B = ("WeightloomAnimaLoader", [50, 450], {"model_name": "anima_b.safetensors"})


def test_save_changes_nothing_in_the_workflow_and_no_press_is_dropped(page, server):
    def save_node(name, y):
        inputs = {"model": (2, 0), "filename_prefix": f"pressed {page.label}/{name}", "save_when": "I press Save"}
        return ("WeightloomSaveModel", [950, y], inputs)

    merge = ("WeightloomMerge", [500, 150], {"model_a": (0, 0), "model_b": (1, 0)})
    noise = ("RandomNoise", [500, 600], {"noise_seed": 5, "control_after_generate": "randomize"})
    build(page, MODEL_A, MODEL_B, merge, noise, save_node("one", 150), save_node("two", 550))
    expect(page.locator(".weightloom-save")).to_have_count(2)
    before = prompt_of(page)["output"]
    page.evaluate("document.querySelectorAll('.weightloom-save').forEach((button) => button.click())")
    for name in ("one", "two"):
        expect(page.get_by_text(f"Saved {name}_00001_")).to_be_visible()
    assert prompt_of(page)["output"] == before

    edit(page, 5, filename_prefix="a?b")
    page.evaluate("document.querySelectorAll('.weightloom-save').forEach((button) => button.click())")
    expect(page.locator(".weightloom-problem")).to_contain_text("has a ?, which Windows does not allow")


def test_each_item_of_a_list_has_its_report(page):
    merge = ("WeightloomMerge", [500, 150], {"model_a": (0, 0), "model_b": (1, 0), "ratio": (2, 0)})
    save = ("WeightloomSaveModel", [950, 150], {"model": (3, 0), "filename_prefix": f"list {page.label}/item"})
    build(page, MODEL_A, MODEL_B, ("FloatList", [50, 750], {"numbers": "0.2 0.4"}), merge, save)
    run(page)
    for number in (1, 2):
        expect(page.get_by_text(f"Saved item_0000{number}_")).to_be_visible()


def test_the_reports_and_the_error_of_a_node_in_a_loop_reach_its_panel(page):
    merge = ("WeightloomMerge", [500, 150], {"model_a": (0, 0), "model_b": (1, 0), "ratio": (2, 0)})
    end = ("LoopEnd", [950, 150], {"result": (3, 0), "turns": 3, "step": 0.25})
    build(page, MODEL_A, MODEL_B, ("LoopStart", [50, 750], {"value": 0.25}), merge, end)
    run(page)
    panel = page.locator(".weightloom-report", has_text="blend")
    expect(panel.locator(".weightloom-summary")).to_have_count(3)

    page.evaluate("app.graph.getNodeById(5).widgets[1].value = 1e7")
    run(page, "execution_error")
    expect(page.locator(".weightloom-report .weightloom-problem")).to_contain_text("ratio")
    page.keyboard.press("Escape")


@pytest.mark.parametrize("in_a_subgraph", [False, True])
def test_an_embedded_workflow_has_only_what_leads_to_the_file_and_opens(in_a_subgraph, page, server):
    name = f"embedded {page.label} {in_a_subgraph}"
    bypassed = ("LoraLoaderModelOnly", [500, 150], {"model": (0, 0), "lora_name": "anima_small.safetensors"})
    picture = ("EmptyImage", [50, 450], {"width": 16, "height": 16, "color": 7654321})
    card = ("WeightloomModelCard", [500, 450], {"title": "Mine", "thumbnail": (2, 0)})
    settings = {"filename_prefix": name, "embed_workflow": True, "save_when": "I press Save"}
    save = ("WeightloomSaveModel", [1000, 150], {"model": (1, 0), "card": (3, 0), **settings})
    others = [("PrimitiveString", [1400, 150], {"value": "SECRET key"}), ("Note", [1400, 450], {"text": "SECRET note"})]
    build(page, MODEL_A, bypassed, picture, card, save, *others)
    edit(page, 2, mode=4)
    if in_a_subgraph:
        page.evaluate("() => void app.graph.convertToSubgraph(new Set([1, 6].map((id) => app.graph.getNodeById(id))))")
    press_save(page)
    (path,) = server.base.glob(f"output/diffusion_models/{name}*")
    header = metadata_of(path)
    assert not any(private in json.dumps(header) for private in ("SECRET", "7654321", "anima_small"))
    assert ("workflow" in header) != in_a_subgraph
    expect(page.locator(".weightloom-report", has_text="holds a workflow")).to_contain_text("Load Anima (Weightloom)")

    page.locator("#comfy-file-input").set_input_files(path)
    page.wait_for_function("app.graph.nodes.length === 3")
    opened = {node["class_type"]: node["inputs"] for node in prompt_of(page)["output"].values()}
    assert opened.keys() == {"WeightloomAnimaLoader", "WeightloomModelCard", "WeightloomSaveModel"}
    assert opened["WeightloomModelCard"]["title"] == "Mine"
    assert all(isinstance(opened["WeightloomSaveModel"][link], list) for link in ("model", "card"))
