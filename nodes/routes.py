"""What the panels in the browser ask the server."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from aiohttp import web

from ..loaders.core.errors import WeightloomError
from ..loaders.core.hints import without_hints
from ..loaders.core.requirements import requirements_named
from ..loaders.host.catalog import dropdowns
from ..loaders.host.catalog.describing import (
    Description,
    block_groups,
    describe_file,
    describe_load,
    describe_lora,
    preview_of,
)
from ..loaders.host.catalog.lora_tags import library
from ..loaders.host.catalog.watching import changed_files
from ..loaders.host.graph import workflow_of
from ..loaders.host.lora.acted import steps_in_job
from ..loaders.lora.library import NoMatchError
from ..loaders.lora.named_loras import find_named
from ..loaders.lora.sidecars import PICTURE_TYPES
from ..loaders.lora.tags import Tag
from ..loaders.recipe.steps import ALL_STEPS
from .common import Node
from .loras import name_with_options

_MAX_WIRED = 16
_PASTE_SECONDS = 10
"""How long a paste may go on reading files for their hashes."""


def _describe(node: type[Node], request: web.Request) -> Description:
    """Describe the file that is chosen in a node's first file input, and how it fits the models it is wired to."""
    query = request.query
    inputs = {name: query.get(name, "") for name in node.FILES}
    main_input = next(iter(node.FILES))
    shelf = node.FILES[main_input]
    wired = query.getall("wired_to", [])[:_MAX_WIRED]
    path = None if shelf == "lora" else dropdowns.resolve(shelf, inputs[main_input])
    try:
        if path is None:
            options = {**inputs, **query, "allow_unmatched": query.get("allow_unmatched") == "true"}
            return describe_lora(name_with_options(options), wired)
        if node.LOADS:
            return describe_load(path, node.LOADS, node.adapter_path(inputs), wired)
    except NoMatchError:
        raise
    except WeightloomError as error:
        return Description(problems=[str(error)])
    return describe_file(path)


def _rows_for(text: str) -> dict[str, list[Any]]:
    """The rows that pasted text makes, and what there is to say of them. A missing LoRA gets a row too."""
    deadline = time.monotonic() + _PASTE_SECONDS
    try:
        named = find_named(text, library(), lambda done, total: time.monotonic() < deadline)
    except WeightloomError as error:
        return {"rows": [], "notices": [{"problem": str(error)}]}
    notices: list[dict[str, Any]] = [{"problem": problem} for problem in named.problems]
    notices += [{"warning": warning} for warning in named.remarks.warnings]
    notices += [{"note": note} for note in named.remarks.notes]
    for position, lora in enumerate(named.loras):
        if lora.tag.may_be_swapped:
            notices.append({"warning": lora.tag.how_it_was_read(), "swaps": position})
        if lora.problem and lora.page:
            notices.append({"warning": f"{lora.tag.name} was not found. Look for it at ", "page": lora.page})
    return {"rows": [_row_of(lora.tag, lora.listed or lora.tag.name) for lora in named.loras], "notices": notices}


def _row_of(tag: Tag, name: str) -> dict[str, Any]:
    row = {"name": name, "on": True, "strength": tag.strength}
    if tag.strength_clip != tag.strength:
        row["strength_clip"] = tag.strength_clip
    if tag.block_weights:
        row["block_weights"] = tag.block_weights
    if tag.depth:
        row["depth"] = tag.depth
    if tag.steps != ALL_STEPS:
        row |= tag.steps.as_fields()
    return row


def add_routes(routes: web.RouteTableDef, nodes: Sequence[type[Node]]) -> None:
    """Add the routes under /weightloom/ to ComfyUI's server."""
    by_id = {node.ID: node for node in nodes if node.FILES}
    one_at_a_time = asyncio.Lock()  # a node with many rows must not take every thread from a run

    @routes.get("/weightloom/describe")
    async def describe(request: web.Request) -> web.Response:
        try:
            node = by_id.get(request.query.get("node", ""))
            if node is None:
                raise WeightloomError("That is not a Weightloom node with a file input. Reload the page.")
            async with one_at_a_time:
                with without_hints(), requirements_named():
                    description = await asyncio.to_thread(_describe, node, request)
            return web.json_response(asdict(description))
        except WeightloomError as error:
            candidates = error.candidates if isinstance(error, NoMatchError) else []
            return web.json_response(asdict(Description(problems=[str(error)], candidates=candidates)), status=404)

    @routes.get("/weightloom/loras")
    async def loras(request: web.Request) -> web.Response:
        return web.json_response(dropdowns.names_on("lora"))

    @routes.get("/weightloom/blocks")
    async def blocks(request: web.Request) -> web.Response:
        query = request.query
        wired = query.getall("wired_to", [])[:_MAX_WIRED]
        usual = 0 if query.get("usual") == "0" else 1
        groups = await asyncio.to_thread(block_groups, wired, query.get("lora", ""), query.get("weights", ""), usual)
        return web.json_response(list(groups.items()))

    @routes.post("/weightloom/tags")
    async def tags(request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(_rows_for, await request.text()))

    @routes.get("/weightloom/changed")
    async def changed(request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(changed_files, request.query.get("token", "")))

    @routes.get("/weightloom/preview")
    async def preview(request: web.Request) -> web.StreamResponse:
        picture = preview_of(request.query.get("name", ""))
        if picture is None:
            raise web.HTTPNotFound
        headers = {"Content-Type": PICTURE_TYPES[picture.path.suffix], "X-Content-Type-Options": "nosniff"}
        return web.FileResponse(picture.path, headers=headers)

    @routes.get("/weightloom/steps")
    async def steps(request: web.Request) -> web.Response:
        return web.json_response(steps_in_job(request.query.get("prompt_id", "")))

    @routes.get("/weightloom/workflow")
    async def workflow(request: web.Request) -> web.Response:
        return web.json_response(workflow_of(request.query.get("prompt_id", "")))
