"""Quantised files as other tools write them, with the values that they stand for."""

import json
from functools import partial

import comfy_kitchen.tensor as kitchen
import torch

from support.files import marker


def _fp8(
    model, layers, *, dtype=torch.float8_e4m3fn, tile=None, scale_name="weight_scale", described=None, scaled=True
):
    tensors, expected = dict(model), {name: tensor.double() for name, tensor in model.items()}
    for name in layers:
        weight, module = model[name].float(), name.removesuffix("weight")
        rows, columns = (min(size, limit) for size, limit in zip(weight.shape, tile or weight.shape, strict=True))
        tiles = weight.reshape(-1, rows, weight.shape[1] // columns, columns)
        scale = tiles.abs().amax(dim=(1, 3), keepdim=True) / torch.finfo(dtype).max if scaled else torch.ones(())
        data = (tiles / scale).to(dtype)
        tensors[name], expected[name] = data.reshape(weight.shape), (data.double() * scale).reshape(weight.shape)
        if scaled:
            grid = scale[:, 0, :, 0]
            tensors[module + scale_name] = (
                grid.reshape(()) if not tile else grid[..., None] if tile == (1, 64) else grid
            )
        if described == "markers":
            tensors[module + "comfy_quant"] = marker(format=str(dtype).removeprefix("torch."))
        if described == "legacy":
            tensors |= {module + "scale_input": torch.ones(()), "scaled_fp8": torch.zeros(0, dtype=dtype)}
    metadata = None
    if described and described.endswith("."):
        fields = {described + name.removesuffix(".weight"): {"format": "float8_e4m3fn"} for name in layers}
        metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": fields})}
    return tensors, metadata, expected


FP8_SOURCES = {
    "markers": partial(_fp8, described="markers"),
    "e5m2": partial(_fp8, described="markers", dtype=torch.float8_e5m2),
    "header": partial(_fp8, described="net."),
    "header under another prefix": partial(_fp8, described="model.diffusion_model."),
    "legacy": partial(_fp8, described="legacy", scale_name="scale_weight"),
    "legacy e5m2": partial(_fp8, described="legacy", scale_name="scale_weight", dtype=torch.float8_e5m2),
    "no marker": _fp8,
    "row scales": partial(_fp8, tile=(1, 1 << 30), scale_name="scale_weight"),
    "block scales": partial(_fp8, tile=(1, 64), scale_name="scale_weight"),
    "tile scales": partial(_fp8, tile=(128, 128), scale_name="weight_scale_inv"),
    "no scales": partial(_fp8, scaled=False),
}

_KITCHEN = {
    "int8_tensorwise": ("TensorWiseINT8Layout", {"per_channel": True}),
    "convrot": ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "mxfp8": ("TensorCoreMXFP8Layout", {}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}),
    "convrot_w4a4": ("TensorCoreConvRotW4A4Layout", {}),
}
_NEWER_KITCHEN = {"asym_w4a8_int8": ("AsymW4A8Int8Layout", {})}


def in_kitchen_format(model, layers, style):
    tensors, expected = dict(model), dict(model)
    layout, options = (_KITCHEN | _NEWER_KITCHEN)[style]
    fields = (
        {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256}
        if style == "convrot"
        else {"format": style} | ({"convrot_groupsize": 256} if style == "convrot_w4a4" else {})
    )
    for name in layers:
        if style in ("int8_tensorwise", "mxfp8", "nvfp4") or model[name].shape[1] % 256 == 0:
            quantised = kitchen.QuantizedTensor.from_float(model[name].float(), layout, **options)
            for key, part in quantised.state_dict(name).items():
                tensors[key] = part.view(torch.uint8) if part.dtype == torch.float8_e8m0fnu else part
            tensors[name.removesuffix("weight") + "comfy_quant"] = marker(**fields)
            expected[name] = quantised.dequantize()
    return tensors, expected


def in_style(model, layers, style):
    """The tensors and their values, for any style above."""
    return FP8_SOURCES[style](model, layers)[::2] if style in FP8_SOURCES else in_kitchen_format(model, layers, style)
