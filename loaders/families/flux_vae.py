"""The Flux VAE, which Z-Image uses."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from ..core.weights import Shape
from .base import CheckpointLike, Companions, Config, Detection, Family, Folder, Naming, Sizes
from .layout import Layout, Rule, rename
from .shapes import ShapeProbe, Shapes, biased

_MULTIPLIERS = (1, 2, 4, 4)  # each stage's width, as a multiple of the base width
_LAST_STAGE = len(_MULTIPLIERS) - 1
_LATENT = 16
_RGB = 3
_DIFFUSERS_ATTENTION = {"q": "to_q", "k": "to_k", "v": "to_v", "proj_out": "to_out.0"}


def _residual(module: str, source: int, width: int) -> Shapes:
    """Return a residual block from `source` channels to `width`."""
    shapes = {
        **biased(f"{module}.norm1", source),
        **biased(f"{module}.conv1", width, source, 3, 3),
        **biased(f"{module}.norm2", width),
        **biased(f"{module}.conv2", width, width, 3, 3),
    }
    if source != width:
        shapes |= biased(f"{module}.nin_shortcut", width, source, 1, 1)
    return shapes


def _middle(module: str, width: int) -> Shapes:
    shapes = _residual(f"{module}.block_1", width, width)
    shapes |= _residual(f"{module}.block_2", width, width)
    shapes |= biased(f"{module}.attn_1.norm", width)
    for name in ("q", "k", "v", "proj_out"):
        shapes |= biased(f"{module}.attn_1.{name}", width, width, 1, 1)
    return shapes


def _encoder(base: int) -> Shapes:
    shapes = biased("encoder.conv_in", base, _RGB, 3, 3)
    source = base
    for stage, multiplier in enumerate(_MULTIPLIERS):
        width = base * multiplier
        for index in range(2):
            shapes |= _residual(f"encoder.down.{stage}.block.{index}", source, width)
            source = width
        if stage < _LAST_STAGE:
            shapes |= biased(f"encoder.down.{stage}.downsample.conv", width, width, 3, 3)
    shapes |= _middle("encoder.mid", source)
    shapes |= biased("encoder.norm_out", source)
    shapes |= biased("encoder.conv_out", 2 * _LATENT, source, 3, 3)
    return shapes


def _decoder(base: int) -> Shapes:
    middle = base * _MULTIPLIERS[_LAST_STAGE]
    shapes = biased("decoder.conv_in", middle, _LATENT, 3, 3)
    source = middle
    for stage in reversed(range(len(_MULTIPLIERS))):
        width = base * _MULTIPLIERS[stage]
        for index in range(3):
            shapes |= _residual(f"decoder.up.{stage}.block.{index}", source, width)
            source = width
        if stage > 0:
            shapes |= biased(f"decoder.up.{stage}.upsample.conv", width, width, 3, 3)
    shapes |= _middle("decoder.mid", middle)
    shapes |= biased("decoder.norm_out", source)
    shapes |= biased("decoder.conv_out", _RGB, source, 3, 3)
    return shapes


def _shapes(sizes: Sizes) -> Shapes:
    encoder = _encoder(sizes["encoder"]) if sizes["encoder"] else {}
    return encoder | _decoder(sizes["width"])


def _measure(probe: ShapeProbe) -> Sizes:
    return {
        "width": probe.size(0, "decoder.norm_out.weight"),
        "latent": _LATENT,
        "encoder": probe.size(0, "encoder.conv_in.weight") if probe.has("encoder.") else 0,
    }


def _accepts(shapes: Mapping[str, Shape]) -> bool:
    """False for Stable Diffusion's VAEs, which have the same names, with other latent sizes."""
    conv_in = shapes.get("decoder.conv_in.weight")
    return conv_in is None or conv_in[1:] == (_LATENT, 3, 3)


def _residual_rules(native: str, other: str) -> Iterator[Rule]:
    yield rename(f"{native}.{{j}}.nin_shortcut.{{param}}", f"{other}.{{j}}.conv_shortcut.{{param}}")
    yield rename(f"{native}.{{j}}.{{rest}}", f"{other}.{{j}}.{{rest}}")


def _diffusers_rules() -> Iterator[Rule]:
    yield rename("{part}.norm_out.{param}", "{part}.conv_norm_out.{param}")
    yield rename("{part}.mid.block_1.{rest}", "{part}.mid_block.resnets.0.{rest}")
    yield rename("{part}.mid.block_2.{rest}", "{part}.mid_block.resnets.1.{rest}")
    yield rename("{part}.mid.attn_1.norm.{param}", "{part}.mid_block.attentions.0.group_norm.{param}")
    for native_layer, other_layer in _DIFFUSERS_ATTENTION.items():
        native = f"{{part}}.mid.attn_1.{native_layer}"
        other = f"{{part}}.mid_block.attentions.0.{other_layer}"
        yield rename(f"{native}.weight", f"{other}.weight", flat=True)
        yield rename(f"{native}.bias", f"{other}.bias")
    yield rename("encoder.down.{i}.downsample.{rest}", "encoder.down_blocks.{i}.downsamplers.0.{rest}")
    yield from _residual_rules("encoder.down.{i}.block", "encoder.down_blocks.{i}.resnets")
    for stage in range(len(_MULTIPLIERS)):
        # The two layouts count the decoder's stages from opposite ends.
        native = f"decoder.up.{stage}"
        other = f"decoder.up_blocks.{_LAST_STAGE - stage}"
        yield rename(f"{native}.upsample.{{rest}}", f"{other}.upsamplers.0.{{rest}}")
        yield from _residual_rules(f"{native}.block", f"{other}.resnets")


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
    naming=Naming(layouts=(Layout("diffusers", *_diffusers_rules()),)),
    config=Config(folders=_folders),
    companions=Companions(goes_with=lambda sizes: {"model": "Z-Image"}),
)
