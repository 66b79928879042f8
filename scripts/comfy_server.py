"""Start a real ComfyUI on loopback and talk to it over HTTP."""

from __future__ import annotations

import json
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from environment import comfyui_path

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_START_SECONDS = 300


class PromptError(Exception):
    pass


@dataclass
class Server:
    url: str
    base: Path
    process: subprocess.Popen[bytes]
    log: Path

    def request(self, path: str, body: object = None) -> Any:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        with _OPENER.open(urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"})) as reply:
            return json.loads(reply.read() or "null")

    def queue(self, prompt: dict[str, Any], workflow: object = None) -> str:
        extra = {"extra_pnginfo": {"workflow": workflow}} if workflow else {}
        try:
            return str(self.request("/prompt", {"prompt": prompt, "extra_data": extra})["prompt_id"])
        except urllib.error.HTTPError as error:
            raise PromptError(error.read().decode()) from None

    def wait(self, prompt_id: str, pause: float = 0.02) -> dict[str, Any]:
        """Each node's UI output."""
        while not (history := self.request(f"/history/{prompt_id}")):
            time.sleep(pause)
        for event, details in history[prompt_id]["status"]["messages"]:
            if event in ("execution_error", "execution_interrupted"):
                raise PromptError(details.get("exception_message", "interrupted"))
        return dict(history[prompt_id]["outputs"])

    def run(self, prompt: dict[str, Any], workflow: object = None) -> dict[str, Any]:
        return self.wait(self.queue(prompt, workflow))


@contextmanager
def serve(
    base: Path,
    *,
    cpu: bool = True,
    options: Sequence[str] = (),
    python: str | Path = sys.executable,
    host: Path | None = None,
    launcher: Path | None = None,
) -> Iterator[Server]:
    """`launcher` is a script that is given main.py and its arguments, to run in its own way."""
    (base / "custom_nodes").mkdir(parents=True, exist_ok=True)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [str(part) for part in (python, launcher, (host or comfyui_path()) / "main.py") if part]
    command += ["--listen", "127.0.0.1", "--port", str(port)]
    command += ["--disable-api-nodes", "--disable-auto-launch", "--database-url", "sqlite:///:memory:"]
    command += ["--base-directory", str(base), *["--cpu"] * cpu, *options]
    log = base / f"server-{port}.log"
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output, cwd=base) as process:
        server, deadline = Server(f"http://127.0.0.1:{port}", base, process, log), time.monotonic() + _START_SECONDS
        try:
            while True:
                try:
                    server.request("/system_stats")
                    break
                except OSError:
                    if process.poll() is not None or time.monotonic() > deadline:
                        raise RuntimeError(
                            f"ComfyUI did not start:\n{log.read_text(errors='replace')[-4000:]}"
                        ) from None
                    time.sleep(0.1)
            yield server
        finally:
            process.kill()
