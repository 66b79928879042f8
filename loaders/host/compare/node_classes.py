"""What the host knows of a node in a prompt, from its class."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..api import host
from ..prompts import Node

_WEIGHT_TYPES = {"MODEL", "CLIP", "VAE", "MODEL_PATCH", "CONTROL_NET", "UPSCALE_MODEL"}
_PICTURE_TYPES = {"LATENT", "IMAGE"}


class Declared(NamedTuple):
    """One input of a node's class."""

    type: str
    options: dict[str, Any]


def _class_of(node: Node) -> Any:
    return host("nodes:NODE_CLASS_MAPPINGS")[node["class_type"]]


def title_of(node: Node) -> str:
    """What the user knows a node as."""
    usual = host("nodes:NODE_DISPLAY_NAME_MAPPINGS").get(node["class_type"], node["class_type"])
    title = node.get("_meta", {}).get("title") or usual
    return str(title).removesuffix(" (Weightloom)")


def declared_inputs(node: Node) -> dict[str, Declared]:
    """A node's inputs, with those that only its present settings give it."""
    node_class = _class_of(node)
    sections = node_class.INPUT_TYPES()
    if hasattr(node_class, "GET_SCHEMA"):
        sections = host("comfy_api.latest._io:get_finalized_class_inputs")(sections, node["inputs"])[0]
    inputs = {}
    for name, (kind, *options) in {**sections.get("required", {}), **sections.get("optional", {})}.items():
        inputs[name] = Declared(str(kind) if isinstance(kind, str) else "COMBO", options[0] if options else {})
    return inputs


def takes_any_input(node: Node) -> bool:
    """True if a node is given even the inputs that it does not declare."""
    node_class = _class_of(node)
    optional = node_class.INPUT_TYPES().get("optional", {})
    return bool(getattr(node_class, "ACCEPT_ALL_INPUTS", False)) or type(optional) is not dict


def _output_types(node: Node) -> list[str]:
    return [str(kind) for kind in _class_of(node).RETURN_TYPES]


def is_ours(node: Node) -> bool:
    return str(node["class_type"]).startswith("Weightloom")


def bounds_a_loop(node: Node) -> bool:
    """True for the start or the end of one of a newer host's own loops."""
    node_class = _class_of(node)
    schema = node_class.define_schema() if hasattr(node_class, "define_schema") else None
    return "_loop_body" in node or bool(getattr(schema, "loop_boundary", None))


def is_output_node(node: Node) -> bool:
    return bool(getattr(_class_of(node), "OUTPUT_NODE", False))


def only_saves_or_shows(node: Node) -> bool:
    """True for one of the host's own Save and Preview nodes. What another pack's does to a picture cannot be known."""
    module = getattr(_class_of(node), "RELATIVE_PYTHON_MODULE", None) or "nodes"
    is_the_hosts = module.partition(".")[0] in ("nodes", "comfy_extras")
    return is_the_hosts and is_output_node(node) and node["class_type"].startswith(("Save", "Preview"))


def draws(node: Node) -> bool:
    """True for a sampler, a decoder and the like."""
    return not _PICTURE_TYPES.isdisjoint(_output_types(node))


def loads(node: Node) -> bool:
    """True for a node that loads or changes weights."""
    return not draws(node) and not _WEIGHT_TYPES.isdisjoint(_output_types(node))
