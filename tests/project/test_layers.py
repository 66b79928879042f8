"""Imports point one way, wherever in a file they stand."""

import ast
import re
from graphlib import TopologicalSorter

from environment import ROOT

# Each may import only from those before it.
LAYERS = [
    "core",
    "files",
    "quant",
    "recipe",
    "families",
    "lora",
    "merge",
    "building",
    "lora_export",
    "sinks",
    "jobs",
    "arguments",
    "cli",
    "host",
    "nodes",
]
SOURCES = [
    path
    for folder in ("loaders", "nodes")
    for path in (ROOT / folder).rglob("*.py")
    if path != ROOT / "loaders/__init__.py"
]
FAMILY_FILES = {
    path.stem
    for path in (ROOT / "loaders/families").glob("*.py")
    if re.search(r"(=|return) Family\(", path.read_text("utf-8"))
}


def layer_of(parts):
    return parts[1].removesuffix(".py") if parts[0] == "loaders" else parts[0]


def imports(path):
    """Each imported name in full. Ours start with a dot."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = ["", *package[: len(package) - node.level + 1]] if node.level else []
            yield from (".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names)


def importers(pattern):
    found = (path for path in SOURCES if any(re.match(pattern, name) for name in imports(path)))
    return {path.relative_to(ROOT).as_posix() for path in found}


def test_no_part_imports_from_a_later_one():
    upward = [
        (path.name, name)
        for path in SOURCES
        for name in imports(path)
        if name.startswith(".")
        and LAYERS.index(layer_of(name.split(".")[1:])) > LAYERS.index(layer_of(path.relative_to(ROOT).parts))
    ]
    assert upward == []


def test_no_modules_import_each_other():
    def module_of(path):
        return "." + ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")

    modules = {module_of(path): path for path in SOURCES}
    needs = {}
    for module, path in modules.items():
        needs[module] = {name if name in modules else name.rpartition(".")[0] for name in imports(path)}
    assert ".loaders.families.base" in needs[".loaders.families.checkpoint"]
    TopologicalSorter(needs).prepare()  # raises with the cycle


def test_the_host_is_reached_only_through_its_list():
    assert importers(r"(comfy|comfy_extras|comfyui_version|folder_paths|nodes|server|execution|weightloom)\b") == set()
    assert {path.partition("/")[0] for path in importers(r"comfy_api\b")} == {"nodes"}


def test_sinks_never_open_a_source():
    openers = importers(r"\.loaders\.(building\.|families\.survey\.|files\.shards\.open_set|files\.container\.open_)")
    assert "loaders/jobs/api.py" in openers
    assert [path for path in openers if path.startswith("loaders/sinks/")] == []


def test_only_the_host_and_the_qwen3_helper_know_one_family_from_another():
    assert len(FAMILY_FILES) >= 8
    knowing = importers(rf"\.loaders\.families\.({'|'.join(FAMILY_FILES)})\.")
    outside = {path for path in knowing if not path.startswith(("loaders/families/", "loaders/host/", "nodes/"))}
    assert outside == {"loaders/jobs/load_text_encoder.py"}
