"""What a large library costs: one ComfyUI with the pack and one without, on the same folders, asked in turn."""

from __future__ import annotations

import json
import math
import os
import random
import shutil
import statistics
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError

from comfy_server import Server, serve
from environment import copy_pack
from safetensors.torch import load_file
from support.files import with_header
from support.random_models import BY_NAME, STOCK_ANIMA, main_layers, random_lora, random_model, write
from workflows import lora_rows, node

LORAS, FOLDERS, REPOSITORIES, CHAINED, ROUNDS = 5000, 25, 300, 20, 21
LAYOUTS = 100


def _name(number: int) -> str:
    """Half of them lie loose in one folder."""
    return os.path.join(f"folder_{number % FOLDERS}" if number % 2 else "", f"lora_{number}.safetensors")


def _fill(folder: Path) -> None:
    write(folder / "models/diffusion_models/anima.safetensors", random_model("anima", **STOCK_ANIMA), "net.")
    lora = write(folder / "lora", random_lora(dict(list(main_layers("anima", **STOCK_ANIMA).items())[:4])))
    paths = [folder / "models/loras" / _name(number) for number in range(LORAS)]
    for repository in (folder / f"hub/models--someone--model{number}" for number in range(REPOSITORIES)):
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text("a" * 40)
        paths.append(repository / "snapshots" / ("a" * 40) / "adapter_model.safetensors")
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(lora, path)
    for number in range(CHAINED):
        write(paths[number], load_file(lora), metadata={"ss_output_name": f"trained_{number}"})


def _prompt(*, ours: bool) -> dict[str, object]:
    nodes = {"base": ("UNETLoader", {"unet_name": "anima.safetensors", "weight_dtype": "default"})}
    for number in range(CHAINED):
        inputs, last = {"lora_name": _name(number), "strength_model": 0.5}, [list(nodes)[-1], 0]
        if ours:
            nodes[str(number)] = (
                "WeightloomLoraStack",
                inputs | {"strength_clip": 0} | ({"lora_stack": last} if number else {}),
            )
        else:
            nodes[str(number)] = ("LoraLoaderModelOnly", inputs | {"model": last})
    if ours:
        nodes["apply"] = ("WeightloomApplyLoras", {"model": ["base", 0], "lora_stack": [list(nodes)[-1], 0]})
    nodes["end"] = ("PreviewAny", {"source": [list(nodes)[-1], 0]})
    return {key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in nodes.items()}


def _one_node(*, tags: bool) -> dict[str, object]:
    """The same LoRAs in one LoRAs node. Half of the tags have the name that theirs was trained under."""
    names = [_name(number) for number in range(CHAINED)]
    text = " ".join(f"<lora:{'trained' if number % 2 else 'lora'}_{number}:0.5>" for number in range(CHAINED))
    nodes = {"text": node("PrimitiveString", value=text if tags else "")}
    nodes["loras"] = node("WeightloomLoras", loras="[]" if tags else lora_rows(*names), text=["text", 0])
    return nodes | {"end": node("PreviewAny", source=["loras", 0])}


def _run(server: Server, prompt: dict[str, object]) -> None:
    server.wait(server.queue(prompt), pause=0.002)


def measure() -> dict[str, tuple[float, float]]:
    """Median seconds: stock's and ours, or for tags, the rows' and theirs."""
    with tempfile.TemporaryDirectory() as temporary:
        _fill(folder := Path(temporary))
        copy_pack(folder / "ours/custom_nodes/weightloom")
        os.environ["HF_HUB_CACHE"] = str(folder / "hub")
        (paths := folder / "paths.yaml").write_text(
            f"all:\n  base_path: '{folder / 'models'}'\n  loras: loras\n  diffusion_models: diffusion_models\n", "utf-8"
        )
        options = ["--extra-model-paths-config", str(paths)]
        with serve(folder / "stock", options=options) as stock, serve(folder / "ours", options=options) as ours:
            jobs = {
                f"a cached run of {CHAINED} LoRAs": lambda server: _run(server, _prompt(ours=server is ours)),
                "/object_info": lambda server: server.request("/object_info"),
            }
            found = {}
            for label, job in jobs.items():
                seconds: tuple[list[float], list[float]] = ([], [])
                for _ in range(1 + ROUNDS):
                    for server, times in zip((stock, ours), seconds, strict=True):
                        start = time.perf_counter()
                        job(server)
                        times.append(time.perf_counter() - start)
                found[label] = statistics.median(seconds[0][1:]), statistics.median(seconds[1][1:])
            medians = []
            for tags in (False, True):  # not in turn, which would empty the cache
                times = []
                for _ in range(1 + 3 * ROUNDS):
                    start = time.perf_counter()
                    _run(ours, _one_node(tags=tags))
                    times.append(time.perf_counter() - start)
                medians.append(statistics.median(times[1:]))
            found[f"a cached run of {CHAINED} tags, against rows"] = medians[0], medians[1]
            assert len(ours.request("/weightloom/loras")) == LORAS + REPOSITORIES
    return found


def fill_with_real_headers(folder: Path, count: int = LORAS) -> None:
    """LoRAs with a real-size Anima's 840 tensors, in 100 layouts, each with its own metadata. One in 100 is cut short.

    Their data is never read, and is left as holes.
    """
    layers = main_layers("anima", **BY_NAME["anima"].published[0])
    for number in range(count):
        rank = 1 + number % LAYOUTS
        header: dict[str, object] = {"__metadata__": {"ss_output_name": str(number), "ss_tag_frequency": "x" * 20_000}}
        end = 0
        for name, (rows, columns) in layers.items():
            module = "lora_unet_" + name.removesuffix(".weight").replace(".", "_")
            for role, shape in (("lora_down.weight", [rank, columns]), ("lora_up.weight", [rows, rank]), ("alpha", [])):
                start, end = end, end + 2 * math.prod(shape)
                header[f"{module}.{role}"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
        text = json.dumps(header).encode()
        path = folder / _name(number)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        os.truncate(path, 8 + len(text) + end - (number % 101 == 0))


def measure_paste(count: int = 50_000, missing: int = 10) -> dict[str, float]:
    """Seconds from a paste of missing tags until each of its rows has its nearest names: the first, and later ones."""
    chance = random.Random(0)
    syllables = [first + second for first in "bdfghklmnprstvz" for second in "aeiou"]

    def word() -> str:
        return "".join(chance.choices(syllables, k=3))

    def paste(server: Server) -> float:
        names = [f"{word()}_{word()}_style_v2" for _ in range(missing)]
        hashes = ", ".join(f"{name}: {chance.getrandbits(48):012x}" for name in names)
        text = " ".join(f"<lora:{name}:1>" for name in names) + f'\nSteps: 9, Seed: 1, Lora hashes: "{hashes}"'
        start = time.perf_counter()
        rows = server.request("/weightloom/tags", text.encode())["rows"]
        for row in rows:
            with suppress(HTTPError):
                server.request(f"/weightloom/describe?node=WeightloomLoraStack&lora_name={row['name']}")
        assert [row["name"] for row in rows] == names
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as temporary:
        for number in range(count):
            name = f"{word()}_{word()}_style_v{number % 5}"
            path = Path(temporary, f"models/loras/folder_{number % FOLDERS}/{name}.safetensors")
            path.parent.mkdir(parents=True, exist_ok=True)
            fields = {"ss_output_name": word(), "sshs_model_hash": f"{chance.getrandbits(256):064x}"}
            path.write_bytes(with_header({"__metadata__": fields}))
            if number % 2:
                path.with_suffix(".civitai.info").write_text(json.dumps({"id": number, "trainedWords": [word()]}))
        copy_pack(Path(temporary, "custom_nodes/weightloom"))
        os.environ["WEIGHTLOOM_CACHE"] = str(Path(temporary, "cache"))
        with serve(Path(temporary)) as server:
            return {"first": paste(server), "later": statistics.median(paste(server) for _ in range(5))}
