"""How far each precision, and each rank of an extracted LoRA, moves the trained miniature's pictures."""

from __future__ import annotations

import logging
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "scripts"))

import torch
from environment import import_pack
from support.in_process import Host
from support.miniature import LORA, MODELS, Painter, install
from support.pictures import Seen, look_at, psnr
from support.shapes import SUBJECTS

RANKS = (2, 4, 8, 16, 32, 64, 128)


class Comparison:
    """Draws every subject with a model, and prints how near the pictures are to those of a reference model."""

    def __init__(self, painter: Painter, title: str, reference: Any, *, is_outline: bool = False) -> None:
        self._painter, self._expected = painter, painter.draw(reference, SUBJECTS)
        self._wanted = [Seen(subject, is_outline) for subject in SUBJECTS]
        print(f"{title}: {self._count_right(self._expected)}")

    def _count_right(self, pictures: torch.Tensor) -> str:
        right = sum(look_at(picture) == wanted for picture, wanted in zip(pictures, self._wanted, strict=True))
        return f"{right} of {len(pictures)} show their prompt"

    def show(self, label: str, model: Any) -> None:
        pictures = self._painter.draw(model, SUBJECTS)
        print(f"  {label}: {psnr(pictures, self._expected):.1f} dB, {self._count_right(pictures)}", flush=True)


def _cast_to_fp8(host: Host, name: str) -> Any:
    """As the stock loader's fp8_e4m3fn does. That loader cannot build the miniature's sizes, so ours is told to."""
    with patch("comfy.cli_args.args.fp8_e4m3fn_unet", True):
        return host.model(name)


def precisions(host: Host, painter: Painter) -> None:
    from weightloom.loaders.quant.precision import PRECISIONS, Precision

    weightloom, folder = import_pack(), host.base / "models/diffusion_models"
    comparison = Comparison(painter, "The base model, which is stored as bf16", host.model(MODELS["base"]))
    for precision in PRECISIONS:
        if precision in ("keep", "fp32", "bf16"):  # they lose nothing
            continue
        rounded = folder / f"{precision}.{'gguf' if Precision(precision).is_gguf else 'safetensors'}"
        weightloom.convert(folder / MODELS["base"], rounded, precision=precision)
        # Unpacked, so that formats which this ComfyUI cannot run are measured in the same way as the rest.
        weightloom.convert(rounded, folder / f"{precision} unpacked.safetensors", precision="fp32")
        comparison.show(precision, host.model(f"{precision} unpacked.safetensors"))
        if precision.startswith("int8"):
            comparison.show(f"{precision}, inputs rounded too", host.model(rounded.name))
    comparison.show("the stock fp8_e4m3fn cast", _cast_to_fp8(host, MODELS["base"]))


def lora_on_fp8(host: Host, painter: Painter) -> None:
    def apply(model: Any) -> Any:
        return host.ours("ApplyLoras", model=model, lora_stack=host.stack(LORA))[0]

    def stock_lora(model: Any, name: str) -> Any:
        return host.stock("LoraLoaderModelOnly", model=model, lora_name=name, strength_model=1.0)

    base, fp8 = host.model(MODELS["base"]), host.model(MODELS["base"], "fp8_scaled")
    _, renamed = host.save("SaveLora", lora_stack=host.stack(LORA), base_model=base, rank=0)
    comparison = Comparison(painter, "The base model with the LoRA", apply(base), is_outline=True)
    comparison.show("the stock LoRA node, given PEFT's file", stock_lora(base, LORA))
    comparison.show("the stock LoRA node, given Save LoRA's file", stock_lora(base, renamed))
    comparison.show("fp8_scaled, Apply LoRAs", apply(fp8))
    comparison.show("fp8_scaled, in the loader", host.model(MODELS["base"], "fp8_scaled", lora_stack=host.stack(LORA)))
    comparison.show("fp8_scaled, the stock LoRA node", stock_lora(fp8, renamed))
    comparison.show("the stock cast, the stock LoRA node", stock_lora(_cast_to_fp8(host, MODELS["base"]), renamed))


def extraction(host: Host, painter: Painter) -> None:
    base, fine_tune = host.model(MODELS["base"]), host.model(MODELS["outline"])
    comparison = Comparison(painter, "The outline fine-tune", fine_tune, is_outline=True)
    comparison.show("the base model", base)
    for rank in RANKS:
        _, name = host.save("ExtractLora", model=fine_tune, base_model=base, rank=rank)
        comparison.show(
            f"extracted at rank {rank}", host.ours("ApplyLoras", model=base, lora_stack=host.stack(name))[0]
        )


@torch.inference_mode()
def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        base = Path(folder)
        (base / "custom_nodes").mkdir()
        install(base / "models")
        host = Host(base)
        logging.disable(logging.WARNING)
        painter = Painter(host)
        for measure in (precisions, lora_on_fp8, extraction):
            measure(host, painter)


if __name__ == "__main__":
    main()
