"""The Inspect node, and the route that describes a chosen file before anything is queued."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from aiohttp import web
from comfy_api.latest import io

from ..loaders.building.opening import names_of, open_model
from ..loaders.core.errors import WeightloomError
from ..loaders.core.report import Report
from ..loaders.host import catalog
from ..loaders.jobs.inspection import inspect
from ..loaders.lora.plan import open_lora
from ..loaders.recipe.lora import Lora
from ..loaders.recipe.tree import FromFile
from .common import Node

ROUTE = "/weightloom/describe"


class WeightloomInspect(Node):
    ID = "WeightloomInspect"
    TITLE = "Inspect Model File"
    ABOUT = "Say what a model or LoRA is, what goes with it and what is wrong with it, from its header alone."
    ALIASES = ("inspect", "model info", "lora info", "metadata", "what is this file", "trigger words")
    OUTPUTS = (io.String,)
    FILES = {"file_name": "anything"}
    ALWAYS_RUNS = True

    @classmethod
    def inputs(cls) -> list[Any]:
        return [cls.file_input("file_name", "Any model or LoRA in the model folders.")]

    @classmethod
    def validate_inputs(cls, file_name: object) -> bool | str:
        return cls.check_files(file_name=file_name)

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        found = inspect(cls.path("file_name", inputs)).as_report()
        report.summary, report.warnings, report.notes = found.summary, found.warnings, found.notes
        return [str(report)]


def _describe(node: type[Node], query: Mapping[str, str]) -> dict[str, Any]:
    inputs = {name: query.get(name, "") for name in node.FILES}
    name, shelf = next(iter(node.FILES.items()))
    path = catalog.resolve(shelf, inputs[name])
    report = Report()
    try:
        if node.LOADS:  # judged as this node would, so that the wrong kind of file shows too
            report.summary = open_model(
                FromFile(path, names_of(node.LOADS), node.adapter_path(inputs)), report
            ).summary()
            return {"summary": report.summary, "problems": [], "warnings": report.warnings}
        if shelf == "lora":
            open_lora(Lora(path))
    except WeightloomError as error:
        return {"summary": "", "problems": [str(error)], "warnings": []}
    found = inspect(path)
    return {"summary": found.summary, "problems": found.problems, "warnings": found.warnings}


def add_route(routes: web.RouteTableDef, nodes: Sequence[type[Node]]) -> None:
    by_id = {node.ID: node for node in nodes if node.FILES}

    @routes.get(ROUTE)
    async def describe(request: web.Request) -> web.Response:
        try:
            if (node := by_id.get(request.query.get("node", ""))) is None:
                raise WeightloomError("That is not a Weightloom node with a file input. Reload the page.")
            return web.json_response(await asyncio.to_thread(_describe, node, request.query))
        except WeightloomError as error:
            return web.json_response({"summary": "", "problems": [str(error)], "warnings": []}, status=404)
