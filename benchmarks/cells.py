"""How Compare's time grows with the number of cells, on a real server."""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from pathlib import Path

from comfy_server import serve
from environment import copy_pack
from support import miniature
from support.shapes import SIDE
from workflows import axis, node

COUNTS, ROUNDS = (10, 100), 3


def _miniature() -> dict[str, object]:
    settings = miniature.SAMPLER | {"steps": 2, "denoise": 1.0, "positive": ["text", 0], "negative": ["text", 0]}
    return {
        "model": node("WeightloomAnimaLoader", model_name=miniature.MODELS["base"], precision="keep"),
        "clip": node("WeightloomQwen3Loader", encoder_name=miniature.ENCODER, precision="keep"),
        "vae": node("WeightloomVAELoader", vae_name=miniature.VAE),
        "text": node("CLIPTextEncode", clip=["clip", 0], text="a red circle on white"),
        "latent": node("EmptyLatentImage", width=SIDE, height=SIDE, batch_size=1),
        "varied": node("KSampler", model=["model", 0], latent_image=["latent", 0], **settings),
        "picture": node("VAEDecode", samples=["varied", 0], vae=["vae", 0]),
    }


def _flat() -> dict[str, object]:
    """Next to no work, so that only Compare's own time and the host's are left."""
    return {
        "varied": node("EmptyImage", width=SIDE, height=SIDE, batch_size=1, color=0),
        "picture": node("ImageInvert", image=["varied", 0]),
    }


def measure() -> dict[str, list[float]]:
    """The median seconds for each of COUNTS. Every value is new, so no cell comes from the cache."""
    values, found = itertools.count(), {}
    with tempfile.TemporaryDirectory() as temporary:
        miniature.install(Path(temporary, "models"))
        copy_pack(Path(temporary, "custom_nodes/weightloom"))
        with serve(Path(temporary)) as server:
            for label, graph, name in (("the miniature", _miniature(), "seed"), ("a flat colour", _flat(), "color")):
                seconds: dict[int, list[float]] = {count: [] for count in (1, *COUNTS)}
                for count in (1, *COUNTS * ROUNDS):  # the first loads the models
                    x = axis("varied", name, list(itertools.islice(values, count)))
                    start = time.perf_counter()
                    job = server.queue(graph | {"compare": node("WeightloomCompare", image=["picture", 0], x=x)})
                    server.wait(job, pause=0.01)
                    seconds[count].append(time.perf_counter() - start)
                found[label] = [statistics.median(seconds[count]) for count in COUNTS]
    return found
