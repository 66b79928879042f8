"""The Flux VAE, which Z-Image uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..core.weights import Shape
from .base import CheckpointLike, Companions, Config, Detection, Family, Folder, Naming, Sizes
from .layout import Layout, Rule, rename
from .shapes import ShapeProbe, Shapes, biased

_MULTIPLIERS = (1, 2, 4, 4)
_LATENT = 16


def _residual(module: str, source: int, width: int) -> Shapes:
    return {
        **biased(f"{module}.norm1", source),
        **biased(f"{module}.conv1", width, source, 3, 3),
        **biased(f"{module}.norm2", width),
        **biased(f"{module}.conv2", width, width, 3, 3),
        **(biased(f"{module}.nin_shortcut", width, source, 1, 1) if source != width else {}),
    }


def _half(part: str, base: int) -> Shapes:
    encodes, middle = part == "encoder", 4 * base
    way, source = ("down", base) if encodes else ("up", middle)
    shapes = biased(f"{part}.conv_in", source, 3 if encodes else _LATENT, 3, 3)
    stages = range(4) if encodes else range(3, -1, -1)
    for stage in stages:
        width = base * _MULTIPLIERS[stage]
        for index in range(2 if encodes else 3):
            shapes |= _residual(f"{part}.{way}.{stage}.block.{index}", source, width)
            source = width
        if stage != stages[-1]:
            shapes |= biased(f"{part}.{way}.{stage}.{way}sample.conv", width, width, 3, 3)
    shapes |= _residual(f"{part}.mid.block_1", middle, middle) | _residual(f"{part}.mid.block_2", middle, middle)
    shapes |= biased(f"{part}.mid.attn_1.norm", middle)
    for name in ("q", "k", "v", "proj_out"):
        shapes |= biased(f"{part}.mid.attn_1.{name}", middle, middle, 1, 1)
    shapes |= biased(f"{part}.norm_out", source)
    return shapes | biased(f"{part}.conv_out", 2 * _LATENT if encodes else 3, source, 3, 3)


def _shapes(sizes: Sizes) -> Shapes:
    return (_half("encoder", sizes["encoder"]) if sizes["encoder"] else {}) | _half("decoder", sizes["width"])


def _measure(probe: ShapeProbe) -> Sizes:
    return {
        "width": probe.size(0, "decoder.norm_out.weight"),
        "latent": _LATENT,
        "encoder": probe.size(0, "encoder.conv_in.weight") if probe.has("encoder.") else 0,
    }


def _accepts(shapes: Mapping[str, Shape]) -> bool:
    """Stable Diffusion's VAEs have the same names, with other latent sizes."""
    return shapes.get("decoder.conv_in.weight", (0, _LATENT, 3, 3))[1:] == (_LATENT, 3, 3)


def _rules() -> Iterator[Rule]:
    def residuals(ours: str, theirs: str) -> Iterator[Rule]:
        yield rename(f"{ours}.{{j}}.nin_shortcut.{{param}}", f"{theirs}.{{j}}.conv_shortcut.{{param}}")
        yield rename(f"{ours}.{{j}}.{{rest}}", f"{theirs}.{{j}}.{{rest}}")

    yield rename("{part}.norm_out.{param}", "{part}.conv_norm_out.{param}")
    yield rename("{part}.mid.block_1.{rest}", "{part}.mid_block.resnets.0.{rest}")
    yield rename("{part}.mid.block_2.{rest}", "{part}.mid_block.resnets.1.{rest}")
    yield rename("{part}.mid.attn_1.norm.{param}", "{part}.mid_block.attentions.0.group_norm.{param}")
    for name, their_name in (("q", "to_q"), ("k", "to_k"), ("v", "to_v"), ("proj_out", "to_out.0")):
        ours, theirs = f"{{part}}.mid.attn_1.{name}", f"{{part}}.mid_block.attentions.0.{their_name}"
        yield rename(f"{ours}.weight", f"{theirs}.weight", flat=True)
        yield rename(f"{ours}.bias", f"{theirs}.bias")
    yield rename("encoder.down.{i}.downsample.{rest}", "encoder.down_blocks.{i}.downsamplers.0.{rest}")
    yield from residuals("encoder.down.{i}.block", "encoder.down_blocks.{i}.resnets")
    for stage in range(4):  # the two layouts count the decoder's stages from opposite ends
        ours, theirs = f"decoder.up.{stage}", f"decoder.up_blocks.{3 - stage}"
        yield rename(f"{ours}.upsample.{{rest}}", f"{theirs}.upsamplers.0.{{rest}}")
        yield from residuals(f"{ours}.block", f"{theirs}.resnets")


def _folders(checkpoint: CheckpointLike) -> tuple[Folder, ...]:
    config = {
        "_class_name": "AutoencoderKL",
        "down_block_types": ["DownEncoderBlock2D"] * 4,
        "up_block_types": ["UpDecoderBlock2D"] * 4,
        "block_out_channels": [checkpoint.sizes["width"] * multiplier for multiplier in _MULTIPLIERS],
        "layers_per_block": 2,
        "latent_channels": _LATENT,
        "sample_size": 1024,
        "scaling_factor": 0.3611,
        "shift_factor": 0.1159,
        "use_quant_conv": False,
        "use_post_quant_conv": False,
    }
    return (Folder("vae", config),)


FLUX_VAE = Family(
    name="flux_vae",
    label="Flux VAE",
    kind="vae",
    measure=_measure,
    shapes=_shapes,
    published=({"width": 128, "latent": _LATENT, "encoder": 128},),
    remedy="use Load VAE",
    detection=Detection(
        anchors=("decoder.mid.attn_1.norm.weight", "decoder.up.0.block.0.nin_shortcut.weight"),
        accepts=_accepts,
    ),
    naming=Naming(layouts=(Layout("diffusers", *_rules()),)),
    config=Config(folders=_folders),
    companions=Companions(goes_with=lambda sizes: {"model": "Z-Image"}),
)
