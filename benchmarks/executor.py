"""Run prompts through ComfyUI's own executor and default cache, in this process."""

from __future__ import annotations

import asyncio
import ctypes
import uuid

import psutil

_CACHE = {"lru": 0, "ram": 2.0, "ram_inactive": psutil.virtual_memory().total / 2**30}  # as main.py sets it


class Executor:
    """It adds the node OneStep, which samples a model and notes how much RAM is held then."""

    def __init__(self, host) -> None:
        import execution
        import server
        import torch

        import nodes

        self.held_bytes: list[int] = []
        self._host = host
        prompt_server = server.PromptServer(asyncio.new_event_loop())
        self._executor = execution.PromptExecutor(prompt_server, execution.CacheType.RAM_PRESSURE, _CACHE)

        def one_step(_node, model):
            host.sample(model, steps=1, size=32)
            self.held_bytes.append(self.private_bytes())
            return (torch.zeros(1, 8, 8, 3),)

        members = {
            "INPUT_TYPES": classmethod(lambda cls: {"required": {"model": ("MODEL",)}}),
            "RETURN_TYPES": ("IMAGE",),
            "FUNCTION": "run",
            "run": one_step,
        }
        nodes.NODE_CLASS_MAPPINGS["OneStep"] = type("OneStep", (), members)
        nodes.NODE_CLASS_MAPPINGS |= {node.ID: node for node in host.nodes.values()}

    def private_bytes(self) -> int:
        """Resident memory, less maps of files and the host's pinned copy, which both give way when RAM is short."""
        ctypes.CDLL(None).malloc_trim(0)  # or glibc's free memory would count
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared - self._host.management.TOTAL_PINNED_MEMORY

    def run(self, prompt: dict, last: str) -> None:
        self._executor.execute(prompt, uuid.uuid4().hex, {}, [last])
        assert self._executor.success, self._executor.status_messages[-1]
