"""The Z-Image Fun ControlNets: Union 1.0, 2.0, 2.1 and lite."""

from __future__ import annotations

from .base import Blocks, CheckpointLike, Companions, Config, Detection, Family, Folder, Naming, Sizes
from .layout import Layout, rename
from .shapes import ShapeProbe, Shapes, biased, repeat
from .z_image import ATTENTION_RULES, BLOCK_SIZES, block_shapes, diffusers_sizes, measure_blocks

REFINER = "control_noise_refiner"
_BASE_DEPTH = 30

DIFFUSERS = Layout("diffusers", *ATTENTION_RULES)
_SINGLE_FILE = Layout("native", rename("control_all_x_embedder.2-1.{param}", "control_x_embedder.{param}"))


def refiner_is_idle(checkpoint: CheckpointLike) -> bool:
    """Version 2.0 was trained through its control layers instead, so its refiner's output is all zero."""
    name = f"{REFINER}.0.after_proj.weight"
    return checkpoint.sizes["depth"] == 15 and name in checkpoint and not checkpoint[name].float().any()


def _measure(probe: ShapeProbe) -> Sizes:
    return {
        **measure_blocks(probe, "control_layers", REFINER),
        "channels": probe.size(1, "control_all_x_embedder.2-1.weight") // 4,
        "refiner_control": int(probe.has(f"{REFINER}.0.after_proj") or probe.has(f"{REFINER}.0.before_proj")),
    }


def _shapes(sizes: Sizes) -> Shapes:
    width = sizes["width"]

    def controlling(stack: str, count: int) -> Shapes:
        block = {**block_shapes(sizes), **biased("after_proj", width, width)}
        return {**biased(f"{stack}.0.before_proj", width, width), **repeat(stack, count, block)}

    plain_refiner = repeat(REFINER, sizes["refiners"], block_shapes(sizes))
    return {
        **biased("control_all_x_embedder.2-1", width, 4 * sizes["channels"]),
        **(controlling(REFINER, sizes["refiners"]) if sizes["refiner_control"] else plain_refiner),
        **controlling("control_layers", sizes["depth"]),
    }


def _folders(checkpoint: CheckpointLike) -> tuple[Folder, ...]:
    sizes = checkpoint.sizes
    refiner = "control_layers" if refiner_is_idle(checkpoint) else REFINER
    config = {
        "_class_name": "ZImageControlNetModel",
        **diffusers_sizes(sizes),
        "control_layers_places": [index * round(_BASE_DEPTH / sizes["depth"]) for index in range(sizes["depth"])],
        "control_refiner_layers_places": list(range(sizes["refiners"])) if sizes["refiner_control"] else None,
        "control_in_dim": sizes["channels"],
        "add_control_noise_refiner": refiner if sizes["refiner_control"] else None,
    }
    return (Folder("controlnet", config),)


Z_IMAGE_CONTROL = Family(
    name="z_image_control",
    label="Z-Image ControlNet",
    kind="control",
    measure=_measure,
    shapes=_shapes,
    published=tuple(
        {**BLOCK_SIZES, "depth": depth, "channels": channels, "refiner_control": int(channels > 16)}
        for depth, channels in ((6, 16), (15, 33), (3, 33))
    ),
    remedy="use Load Z-Image ControlNet",
    detection=Detection(
        anchors=("control_layers.0.adaLN_modulation.0.weight", f"{REFINER}.0.adaLN_modulation.0.weight"),
    ),
    naming=Naming(
        layouts=(DIFFUSERS, _SINGLE_FILE),
        saved_layout=DIFFUSERS,
        idle=lambda checkpoint: REFINER if refiner_is_idle(checkpoint) else None,
    ),
    blocks=Blocks(
        stack="control_layers",
        groups={"refiners": (f"{REFINER}.",), "embedders": ("control_all_x_embedder.",)},
    ),
    config=Config(folders=_folders),
    companions=Companions(goes_with=lambda sizes: {"model": "Z-Image", "vae": "Flux VAE"}),
)
