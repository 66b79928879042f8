"""The Wan 2.1 VAE (whose layout Qwen-Image's shares) and the Wan 2.2 VAE."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from .base import CheckpointLike, Companions, Config, Detection, Family, Folder, Naming, Sizes
from .layout import Layout, Rule, rename, rename_each
from .shapes import ShapeProbe, Shapes, biased, under

_MULTIPLIERS = (1, 2, 4, 4)  # each stage's width, as a multiple of the base width
_LAST_STAGE = len(_MULTIPLIERS) - 1
# The residual blocks in a stage. The layer after them resamples, except in the last stage.
_ENCODER_RESIDUALS = 2
_DECODER_RESIDUALS = 3
# The stages that resample in time as well.
_ENCODER_TIME_STAGES = (1, 2)
_DECODER_TIME_STAGES = (0, 1)
_RESIDUAL_NAMES = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}


def _residual(module: str, source: int, width: int) -> Shapes:
    """Return a residual block from `source` channels to `width`."""
    shapes: Shapes = {
        "residual.0.gamma": (source, 1, 1, 1),
        **biased("residual.2", width, source, 3, 3, 3),
        "residual.3.gamma": (width, 1, 1, 1),
        **biased("residual.6", width, width, 3, 3, 3),
    }
    if source != width:
        shapes |= biased("shortcut", width, source, 1, 1, 1)
    return under(module, shapes)


def _outside_stages(part: str, *, source: int, first: int, middle: int, last: int, out: int) -> Shapes:
    """Return what the encoder or the decoder has besides its stages, from its channels at each point."""
    return {
        **biased(f"{part}.conv1", first, source, 3, 3, 3),
        **_residual(f"{part}.middle.0", middle, middle),
        f"{part}.middle.1.norm.gamma": (middle, 1, 1),
        **biased(f"{part}.middle.1.to_qkv", 3 * middle, middle, 1, 1),
        **biased(f"{part}.middle.1.proj", middle, middle, 1, 1),
        **_residual(f"{part}.middle.2", middle, middle),
        f"{part}.head.0.gamma": (last, 1, 1, 1),
        **biased(f"{part}.head.2", out, last, 3, 3, 3),
    }


def _encoder_layer(stage: int, index: int, *, nested: bool) -> str:
    """Return a layer's name. Wan 2.1 numbers all of its layers in one run; 2.2, `nested`, numbers stages first."""
    if nested:
        return f"encoder.downsamples.{stage}.downsamples.{index}"
    return f"encoder.downsamples.{stage * (_ENCODER_RESIDUALS + 1) + index}"


def _decoder_layer(stage: int, index: int, *, nested: bool) -> str:
    """Return a layer's name, numbered as in the encoder."""
    if nested:
        return f"decoder.upsamples.{stage}.upsamples.{index}"
    return f"decoder.upsamples.{stage * (_DECODER_RESIDUALS + 1) + index}"


def _encoder(sizes: Sizes, *, nested: bool) -> Shapes:
    base = sizes["encoder"]
    latent = sizes["latent"]
    in_channels = 12 if nested else 3  # Wan 2.2 takes RGB in 2x2 patches
    shapes = _outside_stages("encoder", source=in_channels, first=base, middle=4 * base, last=4 * base, out=2 * latent)
    source = base
    for stage, multiplier in enumerate(_MULTIPLIERS):
        width = base * multiplier
        for index in range(_ENCODER_RESIDUALS):
            shapes |= _residual(_encoder_layer(stage, index, nested=nested), source, width)
            source = width
        resampler = _encoder_layer(stage, _ENCODER_RESIDUALS, nested=nested)
        if stage < _LAST_STAGE:
            shapes |= biased(f"{resampler}.resample.1", width, width, 3, 3)
        if stage in _ENCODER_TIME_STAGES:
            shapes |= biased(f"{resampler}.time_conv", width, width, 3, 1, 1)
    return shapes | biased("conv1", 2 * latent, 2 * latent, 1, 1, 1)


def _decoder(sizes: Sizes, *, nested: bool) -> Shapes:
    base = sizes["width"]
    latent = sizes["latent"]
    source = 4 * base
    shapes = biased("conv2", latent, latent, 1, 1, 1)
    shapes |= _outside_stages(
        "decoder", source=latent, first=source, middle=source, last=base, out=sizes["out_channels"]
    )
    for stage, multiplier in enumerate(reversed(_MULTIPLIERS)):
        width = base * multiplier
        for index in range(_DECODER_RESIDUALS):
            shapes |= _residual(_decoder_layer(stage, index, nested=nested), source, width)
            source = width
        resampler = _decoder_layer(stage, _DECODER_RESIDUALS, nested=nested)
        if stage < _LAST_STAGE:
            source = width if nested else width // 2
            shapes |= biased(f"{resampler}.resample.1", source, width, 3, 3)
        if stage in _DECODER_TIME_STAGES:
            shapes |= biased(f"{resampler}.time_conv", 2 * width, width, 3, 1, 1)
    return shapes


def _shapes(sizes: Sizes, *, nested: bool) -> Shapes:
    encoder = _encoder(sizes, nested=nested) if sizes["encoder"] else {}
    return encoder | _decoder(sizes, nested=nested)


def _measure(probe: ShapeProbe) -> Sizes:
    return {
        "width": probe.size(0, "decoder.head.0.gamma"),
        "latent": probe.size(1, "decoder.conv1.weight"),
        "out_channels": probe.size(0, "decoder.head.2.weight"),
        "encoder": probe.size(0, "encoder.conv1.weight") if probe.has("encoder.") else 0,
    }


def _residual_rules(native: str, other: str) -> list[Rule]:
    return rename_each(f"{native}.*.{{param}}", f"{other}.*.{{param}}", _RESIDUAL_NAMES)


def _diffusers_rules(*, nested: bool) -> Iterator[Rule]:
    yield rename("conv1.{param}", "quant_conv.{param}")
    yield rename("conv2.{param}", "post_quant_conv.{param}")
    for part in ("encoder", "decoder"):
        yield rename(f"{part}.conv1.{{param}}", f"{part}.conv_in.{{param}}")
        yield rename(f"{part}.head.0.{{param}}", f"{part}.norm_out.{{param}}")
        yield rename(f"{part}.head.2.{{param}}", f"{part}.conv_out.{{param}}")
        yield rename(f"{part}.middle.1.{{rest}}", f"{part}.mid_block.attentions.0.{{rest}}")
        yield from _residual_rules(f"{part}.middle.0", f"{part}.mid_block.resnets.0")
        yield from _residual_rules(f"{part}.middle.2", f"{part}.mid_block.resnets.1")
    if nested:
        yield from _nested_stage_rules("encoder", "down", residuals=_ENCODER_RESIDUALS)
        yield from _nested_stage_rules("decoder", "up", residuals=_DECODER_RESIDUALS)
    else:
        yield from _flat_stage_rules()


def _nested_stage_rules(part: str, direction: str, *, residuals: int) -> Iterator[Rule]:
    native = f"{part}.{direction}samples.{{i}}.{direction}samples"
    other = f"{part}.{direction}_blocks.{{i}}"
    yield rename(f"{native}.{residuals}.{{rest}}", f"{other}.{direction}sampler.{{rest}}")
    yield from _residual_rules(f"{native}.{{j}}", f"{other}.resnets.{{j}}")


def _flat_stage_rules() -> Iterator[Rule]:
    yield from _residual_rules("encoder.downsamples.{i}", "encoder.down_blocks.{i}")
    yield rename("encoder.downsamples.{i}.resample.{rest}", "encoder.down_blocks.{i}.resample.{rest}")
    yield rename("encoder.downsamples.{i}.time_conv.{rest}", "encoder.down_blocks.{i}.time_conv.{rest}")
    for stage in range(len(_MULTIPLIERS)):
        block = f"decoder.up_blocks.{stage}"
        resampler = _decoder_layer(stage, _DECODER_RESIDUALS, nested=False)
        yield rename(f"{resampler}.{{rest}}", f"{block}.upsamplers.0.{{rest}}")
        for index in range(_DECODER_RESIDUALS):
            yield from _residual_rules(_decoder_layer(stage, index, nested=False), f"{block}.resnets.{index}")


def _numbers(text: str) -> list[float]:
    return [float(number) for number in text.split()]


# diffusers' defaults are Wan 2.1's, so only 2.2 needs its latent statistics written out.
_WAN_22_CONFIG = {
    "is_residual": True,
    "in_channels": 12,
    "patch_size": 2,
    "scale_factor_spatial": 16,
    "latents_mean": _numbers(
        "-0.2289 -0.0052 -0.1323 -0.2339 -0.2799 0.0174 0.1838 0.1557 -0.1382 0.0542 0.2813 0.0891 0.157 -0.0098 "
        "0.0375 -0.1825 -0.2246 -0.1207 -0.0698 0.5109 0.2665 -0.2108 -0.2158 0.2502 -0.2055 -0.0322 0.1109 0.1567 "
        "-0.0729 0.0899 -0.2799 -0.123 -0.0313 -0.1649 0.0117 0.0723 -0.2839 -0.2083 -0.052 0.3748 0.0152 0.1957 "
        "0.1433 -0.2944 0.3573 -0.0548 -0.1681 -0.0667"
    ),
    "latents_std": _numbers(
        "0.4765 1.0364 0.4514 1.1677 0.5313 0.499 0.4818 0.5013 0.8158 1.0344 0.5894 1.0901 0.6885 0.6165 0.8454 "
        "0.4978 0.5759 0.3523 0.7135 0.6804 0.5833 1.4146 0.8986 0.5659 0.7069 0.5338 0.4889 0.4917 0.4069 0.4999 "
        "0.6866 0.4093 0.5709 0.6065 0.6415 0.4944 0.5726 1.2042 0.5458 1.6887 0.3971 1.06 0.3943 0.5537 0.5444 "
        "0.4089 0.7468 0.7744"
    ),
}


def _folders(checkpoint: CheckpointLike, extra: dict[str, Any]) -> tuple[Folder, ...]:
    sizes = checkpoint.sizes
    config = {
        "_class_name": "AutoencoderKLWan",
        "base_dim": sizes["encoder"],
        "decoder_base_dim": sizes["width"],
        "z_dim": sizes["latent"],
        "out_channels": sizes["out_channels"],
        **extra,
    }
    return (Folder("vae", config),)


def _family(version: str, *, nested: bool, published: Sizes, goes_with: str) -> Family:
    resamplers = [_decoder_layer(stage, _DECODER_RESIDUALS, nested=nested) for stage in _DECODER_TIME_STAGES]
    return Family(
        name=f"wan{version}_vae",
        label=f"Wan {version} VAE",
        kind="vae",
        measure=_measure,
        shapes=partial(_shapes, nested=nested),
        published=(published,),
        remedy="use Load VAE",
        detection=Detection(anchors=tuple(f"{resampler}.time_conv.weight" for resampler in resamplers)),
        naming=Naming(layouts=(Layout("diffusers", *_diffusers_rules(nested=nested)),), encoder_only=("conv1.",)),
        config=Config(folders=partial(_folders, extra=_WAN_22_CONFIG if nested else {})),
        companions=Companions(goes_with=lambda sizes: {"model": goes_with}),
    )


WAN_21_VAE = _family(
    "2.1",
    nested=False,
    published={"width": 96, "latent": 16, "out_channels": 3, "encoder": 96},
    goes_with="Anima or Wan",
)
WAN_22_VAE = _family(
    "2.2",
    nested=True,
    published={"width": 256, "latent": 48, "out_channels": 12, "encoder": 160},
    goes_with="Wan 2.2 5B",
)
