"""The templates and the panels in the real frontend."""

import itertools
import json
import re
import time

import pytest
from PIL import Image
from playwright.sync_api import expect
from support.browser import (
    build,
    close_toast,
    edit,
    finish,
    is_shown,
    load,
    move_off_the_tabs,
    press,
    press_save,
    prompt_of,
    run,
    screenshot,
    settle,
    start,
    toast_with,
)
from support.files import DATA
from support.prompts import CHANGES, EVERY_RUN
from support.random_models import main_layers, random_lora, write
from workflows import EXAMPLES, as_prompt, changed, example

import weightloom

MARKUP = "<img src=x onerror=window.injected=1>"
STACK, CONVERT, INSPECT = 2, 3, 4


@pytest.fixture(scope="module", autouse=True)
def _markup(base):
    write(base / "models/loras/markup.safetensors", random_lora(main_layers("anima")), metadata={"trigger": MARKUP})


@pytest.fixture
def convert(schemas):
    """LoRA Stack, Convert and Inspect, as the first release saved them."""

    def workflow(**changes):
        released = json.loads((DATA / "released_workflow.json").read_text("utf-8"))
        files = {"file_name": "diffusion_models/anima.safetensors", "lora_name": "anima.safetensors"}
        return changed(released, schemas, files | changes)

    return workflow


def saved_report(page):
    return page.locator(".weightloom-report", has_text=re.compile("[Ss]aved .*safetensors · "))


def go_to_tab(page, name):
    page.locator(".workflow-tabs").get_by_text(name, exact=True).click()
    page.wait_for_function("name => app.extensionManager.workflow.activeWorkflow.filename === name", arg=name)
    move_off_the_tabs(page)
    expect(page.get_by_role("dialog")).to_have_count(0)  # the tab's preview, under which frontend 1.49 does not undo
    settle(page)


def test_the_examples_are_in_the_template_browser_and_name_their_downloads(server, schemas):
    assert sorted(server.request("/workflow_templates")["ComfyUI-Weightloom"]) == sorted(CHANGES)
    for name in CHANGES:
        assert (EXAMPLES / f"{name}.jpg").is_file()
        nodes = example(name, schemas, {})["nodes"]
        for loader in (node for node in nodes if node["type"].endswith("Loader")):
            (download,) = loader["properties"]["models"]
            assert download["name"] == loader["widgets_values"][0]
            assert download["url"] in nodes[0]["widgets_values"][0]
            assert loader["widgets_values"][1:2] in ([], ["keep"]), name


def test_the_examples_sample_as_the_official_ones_and_have_a_prompt_that_civitai_reads(schemas):
    """Civitai's parser follows a sampler's positive only through inputs that are called text."""
    official = {"Anima with LoRAs": (30, 4, "euler"), "Merge and save": (30, 4, "euler")}
    for name, settings in (official | {"Z-Image with ControlNet": (8, 1, "res_multistep")}).items():
        prompt = as_prompt(example(name, schemas, {}), schemas)
        (sampler,) = (node["inputs"] for node in prompt.values() if node["class_type"] == "KSampler")
        assert (sampler["steps"], sampler["cfg"], sampler["sampler_name"]) == settings
        text = prompt[sampler["positive"][0]]["inputs"]["text"]
        assert isinstance(text, str) and len(text) > 20


def test_no_example_saves_before_it_is_asked_or_has_a_muted_node(schemas):
    for name in CHANGES:
        workflow = example(name, schemas, {})
        assert [node for node in workflow["nodes"] if node["mode"]] == [] and "Ctrl+M" not in str(workflow)
        for node in as_prompt(workflow, schemas).values():
            if node["class_type"].startswith("Weightloom") and "filename_prefix" in node["inputs"]:
                assert node["inputs"]["save_when"] == "I press Save"


@pytest.mark.parametrize("name", CHANGES)
def test_an_example_runs_shows_its_reports_and_survives_saving(name, page, schemas):
    workflow = example(name, schemas, CHANGES[name] | EVERY_RUN)
    ours = sum(node["type"].startswith("Weightloom") for node in workflow["nodes"])
    reports = page.locator(".weightloom-report .weightloom-summary")
    load(page, workflow)
    expect(page.locator(".weightloom-file .weightloom-summary").first).to_contain_text(" · ")
    run(page)
    expect(reports).to_have_count(ours)
    screenshot(page, name)
    find_overlaps = """() => app.graph.nodes.flatMap((a) => app.graph.nodes
        .filter((b) => a.id < b.id && LiteGraph.overlapBounding(a.getBounding(), b.getBounding()))
        .map((b) => [a.title, b.title]))"""
    assert page.evaluate(find_overlaps) == []
    if name.endswith("with LoRAs"):
        page.locator(".weightloom-report summary", has_text="applied").click()
        settle(page)
        assert page.evaluate(find_overlaps) == []

    expect(page.locator(".weightloom-more-widgets[aria-expanded=true]")).to_have_count(0)
    saved = prompt_of(page)
    assert " · " not in str(saved)
    assert {key: node["inputs"] for key, node in saved["output"].items()} == {
        key: node["inputs"] for key, node in as_prompt(workflow, schemas).items()
    }
    expect(page.locator(".weightloom-problem, .weightloom-stale")).to_have_count(0)
    load(page, saved["workflow"])
    expect(reports).to_have_count(0)
    run(page)  # every node is cached now
    expect(reports).to_have_count(ours)


def test_a_report_unfolds_and_shows_metadata_as_text(page, convert):
    load(page, convert(lora_name="markup.safetensors", strength_model=0.1, filename_prefix=f"markup {page.label}"))
    run(page)
    report = page.locator(".weightloom-report", has_text="Saved markup")
    expect(report.locator(".weightloom-warning", has_text="rounding noise")).to_be_visible()
    expect(report.locator(".weightloom-chart").first).to_be_hidden()
    report.locator("summary").click()
    expect(report.get_by_text(MARKUP)).to_be_visible()
    expect(report.locator(".weightloom-chart").last.locator(".weightloom-column i")).to_have_count(4)
    screenshot(page, "Report")
    assert (page.locator(".weightloom img").count(), page.evaluate("window.injected")) == (0, None)


def test_search_finds_a_node_and_choosing_a_file_describes_it(page):
    build(page)
    settle(page)
    # The frontend goes by the times of two clicks, which a busy machine draws apart.
    page.evaluate(
        """() => {
            for (const type of ["pointerdown", "pointerup", "pointerdown", "pointerup"]) {
                const state = { clientX: 700, clientY: 300, buttons: Number(type === "pointerdown") };
                app.canvas.canvas.dispatchEvent(new PointerEvent(type, { ...state, pointerId: 1, isPrimary: true }));
            }
        }"""
    )
    search = page.get_by_role("dialog").get_by_role("combobox").first
    expect(search).to_be_focused()
    search.fill("Load Anima")
    expect(page.get_by_role("option").first).to_contain_text("Load Anima (Weightloom)")
    page.keyboard.press("Enter")
    page.wait_for_function("app.canvas.state.ghostNodeId != null")  # it follows the pointer until it is put down
    expect(page.get_by_role("dialog")).to_have_count(0)  # the search fades out, and would take the click
    page.mouse.move(720, 320, steps=3)
    settle(page)
    page.mouse.click(720, 320)
    page.wait_for_function("app.canvas.state.ghostNodeId == null")
    panel = page.locator(".weightloom-file")
    expect(panel).to_have_text("Anima · 2 blocks · bf16 · 2.7 MB")
    page.evaluate(
        """() => {
            const [node] = app.graph.nodes;
            node.widgets[0].setValue("z_image.safetensors", { node, canvas: app.canvas });
        }"""
    )
    expect(panel.locator(".weightloom-problem")).to_contain_text("use Load Z-Image")
    screenshot(page, "Problem")


def test_a_report_stays_with_its_tab_and_outlives_undo(page, convert):
    load(page, convert() | {"id": "11111111-1111-4111-8111-111111111111"}, "First")
    # Two pictures from one workflow open as two tabs with the same id.
    load(page, convert(filename_prefix=page.label) | {"id": "11111111-1111-4111-8111-111111111111"}, "Second")
    page.evaluate(
        """() => {  // hold the results back until the other tab is on screen
            const { socket } = app.api, held = [];
            const hold = (event) => (event.stopImmediatePropagation(), held.push(event.data));
            socket.addEventListener("message", hold, true);
            window.release = () => {
                socket.removeEventListener("message", hold, true);
                held.forEach((data) => socket.dispatchEvent(new MessageEvent("message", { data })));
            };
        }"""
    )
    start(page)
    go_to_tab(page, "First")
    page.wait_for_function("app.graph.getNodeById(3)?.widgets[1].value === 'anima_fp8'")
    page.evaluate("release()")
    finish(page)
    settle(page)
    expect(page.locator(".weightloom-run")).to_have_count(0)
    go_to_tab(page, "Second")
    expect(saved_report(page)).to_contain_text(f"Saved {page.label}")

    for strength in (0.5, 0.25):
        edit(page, STACK, strength_model=strength)
    expect(saved_report(page)).to_contain_text("Out of date: something has changed")
    expect(page.locator(".weightloom-stale")).to_have_count(2)  # and not Inspect, which does not depend on it
    screenshot(page, "Out of date")
    for strength in (0.5, 1):
        settle(page)
        press(page, "Control+z")
        page.wait_for_function(f"app.graph.getNodeById({STACK})?.widgets[1].value === {strength}")
        expect(saved_report(page)).to_be_visible()
    expect(page.locator(".weightloom-stale")).to_have_count(0)


def test_a_bypassed_or_muted_node_says_so(page, convert):
    load(page, convert())
    run(page)
    expect(saved_report(page)).to_be_visible()
    edit(page, STACK, mode=4)
    edit(page, INSPECT, mode=2)
    labels = ["this node is bypassed", "something has changed since this ran", "this node is muted"]
    for label in labels:
        expect(page.get_by_text(f"Out of date: {label}.")).to_have_count(1)
    expect(page.locator(".weightloom-stale", has_text="number 1")).to_have_css("opacity", "0.45")


def test_an_error_takes_the_place_of_the_report_on_the_node_where_it_was_made(page, convert, server):
    load(page, convert(filename_prefix="errors"))
    run(page)
    expect(saved_report(page)).to_be_visible()
    problem = page.locator(".weightloom-report .weightloom-problem")

    edit(page, CONVERT, keep_layers="nonsense")
    run(page, "execution_error")
    expect(problem).to_contain_text("'nonsense', names nothing in this model")
    expect(saved_report(page)).to_have_count(0)
    screenshot(page, "Error")

    edit(page, CONVERT, keep_layers="", filename_prefix="done./model")
    edit(page, STACK, block_weights="0-1=half")
    expect(problem).to_have_count(0)
    assert set(run(page, "refused")) == {str(STACK), str(CONVERT)}
    expect(problem).to_have_count(2)
    expect(problem.filter(has_text="prefix")).to_have_text(
        "The filename_prefix 'done./model' has a folder that ends in a dot, which Windows does not allow. "
        "Take the dot out."
    )
    expect(page.get_by_text("'0-1=half', needs a number after the =")).to_have_count(1)


def test_a_save_has_todays_date_is_listed_at_once_and_is_no_asset(page, convert, server):
    load(page, convert(filename_prefix=f"{page.label}_%date:yyyy-MM-dd%"))
    job = run(page)
    name = f"diffusion_models/{page.label}_{time.strftime('%Y-%m-%d')}_00001_.safetensors"
    assert (server.base / "output" / name).is_file()
    page.wait_for_function(
        f"name => app.graph.getNodeById({INSPECT}).widgets[0].options.values.includes(name)", arg=name
    )
    assert server.request(f"/api/jobs/{job['prompt_id']}")["outputs_count"] == 0

    expect(page.locator(".weightloom-summary")).to_have_count(3)
    with page.expect_response("**/weightloom/describe*"):
        press(page, "r")
    settle(page)
    expect(page.locator(".weightloom-summary")).to_have_count(3)


def test_a_panel_hides_what_is_under_it_and_lets_the_wheel_zoom(page):
    inspect = ("WeightloomInspect", [300, 200], {"file_name": "diffusion_models/anima.safetensors"})
    build(page, inspect, ("WeightloomVAELoader", [330, 330], {"vae_name": "wan.safetensors"}))
    run(page)
    report, under = page.locator(".weightloom", has_text="Parameters"), page.locator(".weightloom", has_text="VAE · ")
    for _ in range(2):
        report.locator("summary").click()
    expect(report.get_by_text("Parameters")).to_be_visible()
    settle(page)
    area = under.bounding_box()
    area["width"] = 200
    with_it = page.screenshot(clip=area)
    under.evaluate("panel => panel.style.visibility = 'hidden'")
    assert page.screenshot(clip=area) == with_it
    screenshot(page, "Overlap")

    report.locator("summary").hover()
    page.mouse.wheel(0, -240)
    page.wait_for_function("app.canvas.ds.scale > 1")


def test_an_encoder_or_a_vae_for_another_model_is_named_before_any_run(page, schemas):
    wrong = {"encoder_name": "qwen3_4b.safetensors", "vae_name": "flux.safetensors"}
    load(page, example("Anima with LoRAs", schemas, CHANGES["Anima with LoRAs"] | wrong | {"loras": "[]"}))
    problems = page.locator(".weightloom-problem")
    for name, wanted in (("qwen3_4b", "Qwen3-0.6B"), ("flux", "Qwen-Image VAE")):
        text = f"{name}.safetensors is for Z-Image, but anima.safetensors is Anima, which needs {wanted}"
        expect(problems.filter(has_text=text)).to_be_visible()
    expect(page.locator(".weightloom-summary", has_text="for Z-Image")).to_have_count(2)
    screenshot(page, "Mismatch")
    loader = page.evaluate("app.graph.nodes.find((node) => node.type === 'WeightloomQwen3Loader').id")
    edit(page, loader, encoder_name="qwen3.safetensors")
    expect(page.locator(".weightloom-summary", has_text="for Anima")).to_have_count(1)
    expect(problems).to_have_count(1)


def test_a_warning_from_inside_a_sampler_is_shown_once_and_as_text(page):
    def warn():
        page.evaluate("(text) => app.api.dispatchCustomEvent('weightloom.warning', { text })", MARKUP)

    toast = toast_with(page, MARKUP)
    for _ in range(2):  # once closed, it must show again
        warn()
        expect(toast).to_have_count(1)
        warn()
        settle(page)
        assert (toast.count(), page.evaluate("window.injected")) == (1, None)
        close_toast(page, MARKUP)


def test_a_first_run_of_make_a_lora_succeeds_and_each_save_is_its_own(page, schemas):
    changes = CHANGES["Make a LoRA"] | {"loras": "[]", "filename_prefix": f"one branch {page.label}"}
    load(page, example("Make a LoRA", schemas, changes))
    run(page)
    expect(page.get_by_text("Not saved. Press Save")).to_have_count(2)
    expect(page.locator(".weightloom-save")).to_have_count(2)
    buttons = page.locator(".weightloom-save").all()
    press_save(page, max((0, 1), key=lambda index: buttons[index].bounding_box()["y"]))
    saved_report(page).locator("summary").click()
    screenshot(page, "Extract")
    saved_report(page).locator(".weightloom-bars").first.evaluate(
        "bars => bars.prepend(...Array.from({ length: 50 }, () => bars.firstChild.cloneNode()))"  # as with 52 blocks
    )
    groups = [
        label.bounding_box()
        for label in saved_report(page).locator(".weightloom-bars").first.locator(".weightloom-group span").all()
    ]
    assert len(groups) > 1 and all(a["x"] + a["width"] < b["x"] for a, b in itertools.pairwise(groups))


def test_rare_widgets_are_behind_more_which_opens_for_a_value_that_is_not_the_default(page, convert):
    build(page, ("WeightloomAnimaLoader", [300, 200], {"model_name": "anima.safetensors"}))
    names = ["model_name", "precision", "llm_adapter_name", "keep_layers", "convrot", "allow_unmatched", "fast_fp8"]

    def expect_shown(*shown):
        for name in names:
            is_shown(page, 1, name, name in shown)

    expect_shown("model_name", "precision")
    page.get_by_label("More settings").click()
    expect_shown(*set(names) - {"convrot"})
    screenshot(page, "More")
    page.get_by_label("More settings").click()
    expect_shown("model_name", "precision")
    edit(page, 1, convrot=True)
    expect_shown(*names)
    page.get_by_label("More settings").click()
    expect(page.get_by_text("more (changed: convrot)")).to_be_visible()

    load(page, convert(key_prefix="net"))
    is_shown(page, CONVERT, "key_prefix", True)
    is_shown(page, STACK, "depth", False)
    expect(page.get_by_text("Run saves it too")).to_be_visible()


def test_r_clears_a_mended_error_and_dates_a_report_whose_file_has_changed(page, convert, server):
    lora = server.base / f"models/loras/mended {page.label}.safetensors"
    write(lora, random_lora(main_layers("z_image")))
    load(page, convert(lora_name=lora.name, filename_prefix=lora.stem))
    run(page, "execution_error")
    problems = page.locator(".weightloom-report .weightloom-problem")
    expect(problems).to_have_count(1)
    write(lora, random_lora(main_layers("anima")))
    page.mouse.click(1500, 950)
    press(page, "r")
    expect(page.locator(".weightloom-problem")).to_have_count(0)
    expect(page.get_by_text(f"Out of date: {lora.name} has been changed or removed.")).to_have_count(1)

    run(page)
    expect(saved_report(page)).to_be_visible()
    expect(page.locator(".weightloom-stale")).to_have_count(0)
    (saved,) = server.base.glob(f"output/diffusion_models/{lora.stem}*")
    saved.unlink()
    press(page, "r")
    expect(saved_report(page)).to_contain_text(f"Out of date: {saved.name} has been changed or removed.")


def test_inspect_leads_with_the_picture_and_the_title(page, server):
    card = {"title": "Ink", "author": "Me", "trigger_phrase": "ink wash", "thumbnail": Image.radial_gradient("L")}
    lora = server.base / "models/loras/with card.safetensors"
    weightloom.edit(lora.with_name("anima.safetensors"), lora, metadata=card, force=True)
    build(page, ("WeightloomInspect", [300, 200], {"file_name": f"loras/{lora.name}"}))
    run(page)
    first = page.locator(".weightloom-outcome > :first-child")
    expect(first.locator("p")).to_have_text(["Title: Ink", "Author: Me", "Trigger words: ink wash"])
    expect(first.locator("img")).to_have_js_property("naturalWidth", 256)
    expect(page.locator(".weightloom-outcome")).not_to_contain_text("base64")
    screenshot(page, "Inspect")
