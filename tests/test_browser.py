"""The nodes in the real frontend, in both renderers. WEIGHTLOOM_SCREENSHOTS names a folder to keep pictures in."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect
from random_models import main_layers, random_lora, write
from support.browser import chromium, open_comfyui
from support.prompts import CHANGES
from workflows import EXAMPLES, as_prompt, example

expect.set_options(timeout=60_000)
MARKUP = "<img src=x onerror=window.injected=1>"


@pytest.fixture(scope="module")
def schemas(server):
    write(
        server.base / "models/loras/markup.safetensors", random_lora(main_layers("anima")), metadata={"trigger": MARKUP}
    )
    return server.request("/object_info")


@pytest.fixture(scope="module", params=["canvas-dark", "vue-light"])
def page(request, server, schemas):
    renderer, palette = request.param.split("-")
    with chromium() as browser, open_comfyui(browser, server, vue=renderer == "vue", palette=palette) as opened:
        opened.label, opened.errors = request.param, []
        opened.on(
            "pageerror",
            lambda error: opened.errors.append(error) if "weightloom" in (error.stack or "").lower() else None,
        )
        yield opened
        assert opened.errors == []


def screenshot(page, name):
    if folder := os.environ.get("WEIGHTLOOM_SCREENSHOTS"):
        page.wait_for_timeout(700)
        page.screenshot(path=Path(folder, f"{name} {page.label}.png"))


def load(page, workflow):
    page.evaluate("workflow => app.loadGraphData(workflow)", workflow)


def run(page):
    event = page.evaluate(
        """() => new Promise((resolve) => {
            for (const name of ["execution_success", "execution_error"])
                app.api.addEventListener(name, (e) => resolve([name, e.detail.exception_message]), { once: true });
            app.queuePrompt(0).then(() => app.lastNodeErrors && resolve(["invalid", app.lastNodeErrors]));
        })"""
    )
    assert event[0] == "execution_success", event


def test_the_examples_are_in_the_template_browser_and_name_their_downloads(server, schemas):
    assert sorted(server.request("/workflow_templates")["ComfyUI-Weightloom"]) == sorted(CHANGES)
    for name in CHANGES:
        assert (EXAMPLES / f"{name}.jpg").is_file()
        nodes = example(name, schemas, {})["nodes"]
        for loader in (node for node in nodes if node["type"].endswith("Loader")):
            (download,) = loader["properties"]["models"]
            assert download["name"] == loader["widgets_values"][0]
            assert download["url"] in nodes[0]["widgets_values"][0]


@pytest.mark.parametrize("name", CHANGES)
def test_an_example_runs_shows_its_reports_and_survives_saving(name, page, schemas):
    workflow = example(name, schemas, CHANGES[name])
    ours = sum(node["type"].startswith("Weightloom") for node in workflow["nodes"])
    reports = page.locator(".weightloom-report .weightloom-summary")
    load(page, workflow)
    expect(page.locator(".weightloom-file .weightloom-summary").first).to_contain_text(" · ")
    run(page)
    expect(reports).to_have_count(ours)
    screenshot(page, name)
    overlaps = page.evaluate(
        """() => app.graph.nodes.flatMap((a) => app.graph.nodes
            .filter((b) => a.id < b.id && LiteGraph.overlapBounding(a.getBounding(), b.getBounding()))
            .map((b) => [a.title, b.title]))"""
    )
    assert overlaps == []

    saved = page.evaluate("async () => JSON.parse(JSON.stringify(await app.graphToPrompt()))")
    assert " · " not in str(saved)
    assert {key: node["inputs"] for key, node in saved["output"].items()} == {
        key: node["inputs"] for key, node in as_prompt(workflow, schemas).items()
    }
    load(page, saved["workflow"])
    expect(reports).to_have_count(0)
    run(page)  # every node is cached now
    expect(reports).to_have_count(ours)


def test_a_report_unfolds_and_shows_metadata_as_text(page, schemas):
    load(
        page,
        example(
            "Convert to FP8",
            schemas,
            CHANGES["Convert to FP8"] | {"lora_name": "markup.safetensors", "strength_model": 0.1},
        ),
    )
    run(page)
    report = page.locator(".weightloom-report", has_text="Saved anima_fp8")
    expect(report.locator(".weightloom-warning")).to_contain_text("rounding noise")
    expect(report.locator(".weightloom-chart").first).to_be_hidden()
    report.locator("summary").click()
    expect(report.get_by_text(MARKUP)).to_be_visible()
    expect(report.locator(".weightloom-chart").last.locator(".weightloom-column i")).to_have_count(4)
    screenshot(page, "Report")
    assert (page.locator(".weightloom img").count(), page.evaluate("window.injected")) == (0, None)


def test_search_finds_a_node_and_choosing_a_file_describes_it(page):
    page.evaluate("app.graph.clear()")
    page.mouse.dblclick(700, 300)
    page.keyboard.type("Load Anima")
    page.get_by_text("Load Anima (Weightloom)").first.wait_for()
    page.keyboard.press("Enter")
    page.mouse.click(700, 300)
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
