"""Write the benchmark's real-size random-weight files, one tensor at a time."""

from __future__ import annotations

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from support.random_models import BY_NAME, main_layers, random_lora, random_tensor, write

from weightloom.loaders.core.weights import Stored
from weightloom.loaders.files.writer import write_file

NARROW = {"width": 512, "mlp_width": 2048}
MODELS = {
    "anima": ("anima", {}),
    "z_image": ("z_image", {}),
    "z_image_b": ("z_image", {}),
    **{f"narrow_{depth}": ("anima", {**NARROW, "depth": depth}) for depth in (28, 70, 140, 280)},
    "short": ("anima", {"depth": 3}),
    "z_image_small": ("z_image", {"depth": 8, "width": 1024, "mlp_width": 2730}),
}
FINE_TUNES = ("anima_b", "anima_c", "anima_d", "short_b", "short_c", "short_d", "z_image_small_b")
"""Each is its base with every weight moved by 2%."""


class _Random(Stored):
    def __init__(self, name: str, shape: tuple[int, ...], generators: list[torch.Generator]) -> None:
        self.name, self.shape, self.dtype, self.generators = name, shape, "BF16", generators

    def chunks(self):
        values, *changes = (random_tensor(self.name, self.shape, one, torch.bfloat16) for one in self.generators)
        yield values.add_(changes[0], alpha=0.02) if changes else values


def main(models: Path, name: str) -> None:
    base = name.rpartition("_")[0] if name in FINE_TUNES else name
    family, changes = MODELS[base]
    sizes = {**BY_NAME[family].published[0], **changes}
    for number in range(3 if name == "z_image" else 1):
        lora = random_lora(main_layers(family, **sizes), rank=32, size=0.05, seed=number)
        write(models / "loras" / f"{name}_{number}.safetensors", lora)
    if name == "anima":
        write(models / "loras/anima_large.safetensors", random_lora(main_layers(family, **sizes), rank=128))
    generators = [
        torch.Generator().manual_seed([*MODELS, *FINE_TUNES].index(one)) for one in dict.fromkeys((base, name))
    ]
    shapes = BY_NAME[family].shapes(sizes)
    tensors = {BY_NAME[family].naming.prefix + key: _Random(key, shape, generators) for key, shape in shapes.items()}
    temporary = models / "diffusion_models" / f"{name}.part"
    temporary.parent.mkdir(parents=True, exist_ok=True)
    temporary.unlink(missing_ok=True)
    write_file(temporary, name, tensors, lambda final: {}, lambda size: None)
    temporary.replace(temporary.with_suffix(".safetensors"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
