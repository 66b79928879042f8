"""What ComfyUI registers in place of the nodes when a package that they need is missing."""

from __future__ import annotations

import logging

from aiohttp import web
from comfy_api.latest import ComfyExtension

from ..loaders.host.api import running_server


class UnfinishedInstall(ComfyExtension):  # type: ignore[misc]
    """Has no nodes, and tells the browser why."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    async def on_load(self) -> None:
        logging.getLogger("weightloom").error(self._problem)
        server = running_server()
        if server is not None:
            server.routes.get("/weightloom/install_problem")(self._tell)

    async def _tell(self, request: web.Request) -> web.Response:
        return web.json_response(self._problem)

    async def get_node_list(self) -> list[type]:
        return []
