"""The Wan 2.1 VAE (whose layout Qwen-Image's shares) and the Wan 2.2 VAE."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from .base import CheckpointLike, Companions, Config, Detection, Family, Folder, Naming, Sizes
from .layout import Layout, Rule, rename
from .shapes import ShapeProbe, Shapes, biased, under

_MULTIPLIERS = (1, 2, 4, 4)
_RESIDUAL_NAMES = {
    "residual.0": "norm1",
    "residual.2": "conv1",
    "residual.3": "norm2",
    "residual.6": "conv2",
    "shortcut": "conv_shortcut",
}


def _residual(module: str, source: int, width: int) -> Shapes:
    return under(
        module,
        {
            "residual.0.gamma": (source, 1, 1, 1),
            **biased("residual.2", width, source, 3, 3, 3),
            "residual.3.gamma": (width, 1, 1, 1),
            **biased("residual.6", width, width, 3, 3, 3),
            **(biased("shortcut", width, source, 1, 1, 1) if source != width else {}),
        },
    )


def _ends(part: str, source: int, first: int, middle: int, last: int, out: int) -> Shapes:
    """What the encoder and the decoder have besides their stages."""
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


def _place(part: str, stage: int, index: int, nested: bool) -> str:
    """Wan 2.1 numbers all of its layers in one run; Wan 2.2 numbers stages, then layers."""
    name, per_stage = ("downsamples", 3) if part == "encoder" else ("upsamples", 4)
    return f"{part}.{name}.{stage}.{name}.{index}" if nested else f"{part}.{name}.{stage * per_stage + index}"


def _encoder(sizes: Sizes, nested: bool) -> Shapes:
    base, latent = sizes["encoder"], sizes["latent"]
    shapes = _ends("encoder", 12 if nested else 3, base, 4 * base, 4 * base, 2 * latent)
    source = base
    for stage, multiplier in enumerate(_MULTIPLIERS):
        width = base * multiplier
        for index in range(2):
            shapes |= _residual(_place("encoder", stage, index, nested), source, width)
            source = width
        if stage < 3:
            shapes |= biased(_place("encoder", stage, 2, nested) + ".resample.1", width, width, 3, 3)
        if stage in (1, 2):
            shapes |= biased(_place("encoder", stage, 2, nested) + ".time_conv", width, width, 3, 1, 1)
    return shapes | biased("conv1", 2 * latent, 2 * latent, 1, 1, 1)


def _shapes(sizes: Sizes, *, nested: bool) -> Shapes:
    base, latent = sizes["width"], sizes["latent"]
    shapes = biased("conv2", latent, latent, 1, 1, 1)
    shapes |= _ends("decoder", latent, 4 * base, 4 * base, base, sizes["out_channels"])
    source = 4 * base
    for stage, multiplier in enumerate(reversed(_MULTIPLIERS)):
        width = base * multiplier
        for index in range(3):
            shapes |= _residual(_place("decoder", stage, index, nested), source, width)
            source = width
        if stage < 3:
            source = width if nested else width // 2
            shapes |= biased(_place("decoder", stage, 3, nested) + ".resample.1", source, width, 3, 3)
        if stage < 2:
            shapes |= biased(_place("decoder", stage, 3, nested) + ".time_conv", 2 * width, width, 3, 1, 1)
    return (_encoder(sizes, nested) if sizes["encoder"] else {}) | shapes


def _measure(probe: ShapeProbe) -> Sizes:
    return {
        "width": probe.size(0, "decoder.head.0.gamma"),
        "latent": probe.size(1, "decoder.conv1.weight"),
        "out_channels": probe.size(0, "decoder.head.2.weight"),
        "encoder": probe.size(0, "encoder.conv1.weight") if probe.has("encoder.") else 0,
    }


def _rules(nested: bool) -> Iterator[Rule]:
    def residual(ours: str, theirs: str) -> Iterator[Rule]:
        for part, their_part in _RESIDUAL_NAMES.items():
            yield rename(f"{ours}.{part}.{{param}}", f"{theirs}.{their_part}.{{param}}")

    yield rename("conv1.{param}", "quant_conv.{param}")
    yield rename("conv2.{param}", "post_quant_conv.{param}")
    for part in ("encoder", "decoder"):
        yield rename(f"{part}.conv1.{{param}}", f"{part}.conv_in.{{param}}")
        yield rename(f"{part}.head.0.{{param}}", f"{part}.norm_out.{{param}}")
        yield rename(f"{part}.head.2.{{param}}", f"{part}.conv_out.{{param}}")
        yield rename(f"{part}.middle.1.{{rest}}", f"{part}.mid_block.attentions.0.{{rest}}")
        yield from residual(f"{part}.middle.0", f"{part}.mid_block.resnets.0")
        yield from residual(f"{part}.middle.2", f"{part}.mid_block.resnets.1")
    if nested:
        for part, way, last in (("encoder", "down", 2), ("decoder", "up", 3)):
            ours, theirs = f"{part}.{way}samples.{{i}}.{way}samples", f"{part}.{way}_blocks.{{i}}"
            yield rename(f"{ours}.{last}.{{rest}}", f"{theirs}.{way}sampler.{{rest}}")
            yield from residual(f"{ours}.{{j}}", f"{theirs}.resnets.{{j}}")
        return
    yield from residual("encoder.downsamples.{i}", "encoder.down_blocks.{i}")
    yield rename("encoder.downsamples.{i}.resample.{rest}", "encoder.down_blocks.{i}.resample.{rest}")
    yield rename("encoder.downsamples.{i}.time_conv.{rest}", "encoder.down_blocks.{i}.time_conv.{rest}")
    for stage in range(4):
        block = f"decoder.up_blocks.{stage}"
        yield rename(_place("decoder", stage, 3, nested) + ".{rest}", f"{block}.upsamplers.0.{{rest}}")
        for index in range(3):
            yield from residual(_place("decoder", stage, index, nested), f"{block}.resnets.{index}")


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


def _family(version: str, nested: bool, published: Sizes, goes_with: str) -> Family:
    return Family(
        name=f"wan{version}_vae",
        label=f"Wan {version} VAE",
        kind="vae",
        measure=_measure,
        shapes=partial(_shapes, nested=nested),
        published=(published,),
        remedy="use Load VAE",
        detection=Detection(
            anchors=tuple(_place("decoder", stage, 3, nested) + ".time_conv.weight" for stage in (0, 1)),
        ),
        naming=Naming(layouts=(Layout("diffusers", *_rules(nested)),), encoder_only=("conv1.",)),
        config=Config(folders=partial(_folders, extra=_WAN_22_CONFIG if nested else {})),
        companions=Companions(goes_with=lambda sizes: {"model": goes_with}),
    )


WAN_21_VAE = _family("2.1", False, {"width": 96, "latent": 16, "out_channels": 3, "encoder": 96}, "Anima or Wan")
WAN_22_VAE = _family("2.2", True, {"width": 256, "latent": 48, "out_channels": 12, "encoder": 160}, "Wan 2.2 5B")
