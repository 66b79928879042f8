"""Build and read files without any of Weightloom's own code."""

import gzip
import json
import math
from functools import cache
from pathlib import Path

import torch
from safetensors import safe_open

from support.random_models import write

_SIZES = {"BF16": 2, "F16": 2, "F32": 4, "U8": 1}
DATA = Path(__file__).parents[1] / "data"


@cache
def published_layouts():
    """Every tensor's type and shape in 27 published checkpoints."""
    return json.loads(gzip.decompress((DATA / "published_layouts.json.gz").read_bytes()))


def with_header(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def write_hollow(path, layout, metadata=None):
    """A real-size file that takes no room on a file system with sparse files."""
    header, offset = {"__metadata__": metadata or {}}, 0
    for name, (dtype, shape) in layout.items():
        size = math.prod(shape) * _SIZES[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    with path.open("wb") as file:
        file.truncate(file.write(with_header(header)) + offset)
    return path


def write_shards(folder, tensors, count=3, stem="model", index=True):
    """Tensors are dealt out in turn, so that q, k and v, or a weight and its scale, are parted."""
    names = [f"{stem}-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    weight_map = {key: names[position % count] for position, key in enumerate(sorted(tensors))}
    paths = [write(folder / name, {k: t for k, t in tensors.items() if weight_map[k] == name}) for name in names]
    if index:
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return paths


def read(path, prefix=""):
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    assert all(name.startswith(prefix) for name in tensors)
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def dequantised(tensors):
    return {
        name: tensor.double() * tensors.get(f"{name}_scale", torch.ones(())).double()
        for name, tensor in tensors.items()
        if not name.endswith(("weight_scale", "comfy_quant"))
    }


def relative_error(found, expected):
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def assert_same(found, expected, tolerance=0.0):
    assert set(found) == set(expected)
    for name, tensor in expected.items():
        pair = found[name].double(), tensor.double()
        if not torch.equal(*pair):  # which is much quicker
            torch.testing.assert_close(*pair, atol=tolerance, rtol=0, msg=lambda m, n=name: f"{n}: {m}")


def with_kohya_lora(model, lora, strength=1.0, wrapper="lora_unet"):
    """Plain arithmetic in float64."""
    merged = {name: tensor.double() for name, tensor in model.items()}
    for name in model:
        module = f"{wrapper}_{name.removesuffix('.weight').replace('.', '_')}"
        if f"{module}.alpha" in lora:
            up, down = (lora[f"{module}.lora_{side}.weight"].double() for side in ("up", "down"))
            merged[name] = merged[name] + strength * float(lora[f"{module}.alpha"]) / len(down) * up @ down
    return merged


def hub_repository(cache_folder, repository):
    """An empty snapshot folder, as huggingface_hub lays one out."""
    root, commit = Path(cache_folder, "models--" + repository.replace("/", "--")), "a" * 40
    (root / "refs").mkdir(parents=True, exist_ok=True)
    (root / "refs/main").write_text(commit)
    (root / "snapshots" / commit).mkdir(parents=True, exist_ok=True)
    return root / "snapshots" / commit
