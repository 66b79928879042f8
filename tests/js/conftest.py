import os

import pytest
from support.browser import chromium, close_other_tabs, open_comfyui


@pytest.fixture(scope="package", params=["canvas-dark", "vue-light"])
def _frontend(request, server):
    """The real frontend, in each renderer and each theme. WEIGHTLOOM_SWAP_THEMES gives the other two pairs."""
    renderer, palette = request.param.split("-")
    if os.environ.get("WEIGHTLOOM_SWAP_THEMES"):
        palette = {"dark": "light", "light": "dark"}[palette]
    with chromium() as browser, open_comfyui(browser, server, vue=renderer == "vue", palette=palette) as opened:
        opened.label = f"{renderer}-{palette}"
        opened.errors = []
        opened.on("pageerror", lambda error: opened.errors.append(error.stack or ""))
        yield opened


@pytest.fixture
def page(_frontend):
    """The frontend, which must see no error from the pack, and no use of anything deprecated."""
    yield _frontend
    close_other_tabs(_frontend)
    errors, _frontend.errors = _frontend.errors, []
    assert _frontend.evaluate("[...window.deprecatedUses]") == []
    assert [error for error in errors if "weightloom" in error.lower()] == []
