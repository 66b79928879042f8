"""A quantised weight: one entry that carries its own scales, so that no rename can part them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..core.errors import WeightloomError
from ..core.weights import Bytes, Fill, InMemory, Stacked, Weight

if TYPE_CHECKING:
    import torch

    from ..files.stored import Extent

FP8_FORMATS = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2"}
INT8_FORMAT = "int8_tensorwise"
PACKED_FORMATS = ("mxfp8", "nvfp4")
SCALE = "weight_scale"


@dataclass(frozen=True)
class Quant:
    """What the host's comfy_quant marker says."""

    format: str
    rotation: int = 0
    """The convrot group size, or 0."""
    full_precision: bool = False

    @property
    def is_fp8(self) -> bool:
        return self.format in FP8_FORMATS.values()

    @property
    def label(self) -> str:
        return "fp8_scaled" if self.is_fp8 else "int8" if self.format == INT8_FORMAT else self.format

    def marker(self) -> bytes:
        fields: dict[str, object] = {"format": self.format}
        if self.rotation:
            fields |= {"convrot": True, "convrot_groupsize": self.rotation}
        if self.full_precision:
            fields["full_precision_matrix_mult"] = True
        return json.dumps(fields).encode()


# What we write. Without full_precision the host would round an FP8 layer's inputs as well, with no scale.
# It rounds an int8 layer's inputs either way, with a scale for each token.
FP8 = Quant(FP8_FORMATS["F8_E4M3"], full_precision=True)
INT8 = Quant(INT8_FORMAT)


class Quantised(Weight):
    quant: Quant

    def __init__(self, data: Weight, scales: Mapping[str, Weight], quant: Quant, origin: str) -> None:
        self.data, self.scales, self.quant, self.origin = data, scales, quant, origin
        self.dtype = data.dtype
        self.shape = (data.rows, data.columns * 2) if quant.format == "nvfp4" else data.shape

    @property
    def scaling(self) -> str:
        """One scale for the whole `tensor`, for each `row`, or for each `block`."""
        scale = self.scales[SCALE]
        if self.quant.format in PACKED_FORMATS:
            return "block"
        return "tensor" if scale.numel == 1 else "row" if scale.rows == scale.numel == self.rows else "block"

    def parts(self, name: str) -> dict[str, Weight]:
        module = name.removesuffix("weight")
        scales = {module + suffix: scale for suffix, scale in sorted(self.scales.items())}
        return {name: self.data, **scales, module + "comfy_quant": Bytes(self.quant.marker())}

    def numbers(self) -> list[Weight]:
        """Its data, then its scales."""
        return [self.data, *(scale for _, scale in sorted(self.scales.items()))]

    def extents(self) -> list[Extent]:
        return self.data.extents()

    def slice(self, start: int, stop: int) -> Weight:
        if self.scaling == "block":
            return super().slice(start, stop)
        scale = self.scales[SCALE] if self.scaling == "tensor" else self.scales[SCALE].slice(start, stop)
        return Quantised(self.data.slice(start, stop), {**self.scales, SCALE: scale}, self.quant, self.origin)

    def filler(self, device: torch.device) -> Fill:
        from ..core.kernels import rotate, widen

        smoothing = self.scales["pre_quant_scale"].values(device) if "pre_quant_scale" in self.scales else None
        unpacked = self._unpack() if self.quant.format in PACKED_FORMATS else None
        if unpacked is None:
            scale = self.scales[SCALE]
            grid = scale.values(device).reshape(scale.rows, -1)
            grid = grid.repeat_interleave(self.rows // scale.rows, dim=0)[:, :, None]

        def fill(out: torch.Tensor, start: int) -> None:
            stop = start + len(out)
            if unpacked is not None:
                out.copy_(unpacked[start:stop])
            else:
                widen(self.data.raw(start, stop), out)
                out.view(len(out), grid.shape[1], -1).mul_(grid[start:stop])
            if self.quant.rotation:
                rotate(out, self.quant.rotation)
            if smoothing is not None:  # the host multiplies the input by it, which is the same thing
                out.mul_(smoothing.reshape(1, -1))

        return fill

    def _unpack(self) -> torch.Tensor:
        import torch

        try:
            import comfy_kitchen
        except ImportError:
            raise WeightloomError(
                f"{self.origin} is stored as {self.quant.format}, which only comfy-kitchen can unpack. "
                "Use precision keep, or run this with ComfyUI's Python, or install comfy-kitchen."
            ) from None
        data, blocks = self.data.read(), self.scales[SCALE].read()
        values: torch.Tensor
        if self.quant.format == "mxfp8":
            values = comfy_kitchen.dequantize_mxfp8(data, blocks.view(torch.float8_e8m0fnu), torch.float32)
        else:
            overall = self.scales["weight_scale_2"].read().float()
            values = comfy_kitchen.dequantize_nvfp4(data, overall, blocks.view(torch.float8_e4m3fn), torch.float32)
        return values


class Scale(Weight):
    """Scales of any float type and shape, as the float32 scalar or column that the host needs."""

    def __init__(self, pieces: Sequence[tuple[Weight, int]], shape: tuple[int, ...]) -> None:
        self._pieces, self.shape, self.dtype = pieces, shape, "F32"

    def raw(self, start: int, stop: int) -> torch.Tensor:
        import torch

        columns = [scale.read().float().reshape(-1, 1).expand(rows, 1) for scale, rows in self._pieces]
        return torch.cat(columns)[start:stop]


def stack(weights: Sequence[Weight]) -> Weight:
    """Fuse q, k and v. Quantised ones keep their bytes, with a scale for each row where they differ."""
    parts = [weight for weight in weights if isinstance(weight, Quantised)]
    if len(parts) < len(weights) or any(
        part.quant != parts[0].quant or part.scaling == "block" or "pre_quant_scale" in part.scales for part in parts
    ):
        return Stacked(weights)
    data = Stacked([part.data for part in parts])
    scale: Weight = Scale([(part.scales[SCALE], part.rows) for part in parts], (data.rows, 1))
    # The three share one input, so the first one's input scale serves them all.
    return Quantised(data, {**parts[0].scales, SCALE: scale}, parts[0].quant, parts[0].origin)


def with_one_scale(weight: Quantised) -> Quantised:
    """Turn row scales that are all equal, as in a qkv that was split and fused again, into one."""
    scales = weight.scales[SCALE].read().flatten()
    if not bool((scales == scales[0]).all()):
        return weight
    return Quantised(weight.data, {**weight.scales, SCALE: InMemory(scales[0].clone())}, weight.quant, weight.origin)
