"""The real frontend in headless Chromium."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_FLAGS = ("background-networking", "component-update", "sync", "quic", "gpu")
_NAMES = ("chromium", "chromium-browser", "google-chrome", "msedge")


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
    context = browser.new_context(viewport={"width": size[0], "height": size[1]})
    context.route(lambda url: not url.startswith(server.url), lambda route: route.abort())
    page = context.new_page()
    page.set_default_timeout(60_000)
    page.goto(server.url)
    page.wait_for_function(
        "window.LiteGraph?.registered_node_types.WeightloomMerge"
        " && window.app?.extensionManager.workflow.activeWorkflow"
    )
    page.wait_for_selector("#splash-loader", state="hidden")
    yield page
    context.close()
