"""The Z-Image Fun ControlNets: Union 1.0, 2.0, 2.1 and lite."""

from __future__ import annotations

from .base import Blocks, CheckpointLike, Companions, Config, Detection, Family, Folder, Naming, Sizes
from .layout import Layout, rename
from .shapes import ShapeProbe, Shapes, biased, repeat
from .z_image import ATTENTION_RULES, BLOCK_SIZES, block_shapes, diffusers_sizes, measure_blocks

REFINER = "control_noise_refiner"
_BASE_DEPTH = 30  # of the Z-Image that it controls
_VERSION_2_DEPTH = 15
_PATCH_PIXELS = 4

DIFFUSERS = Layout("diffusers", *ATTENTION_RULES)
_SINGLE_FILE = Layout("native", rename("control_all_x_embedder.2-1.{param}", "control_x_embedder.{param}"))


def refiner_is_idle(checkpoint: CheckpointLike) -> bool:
    """True if its refiner's output is all zero, as in version 2.0, which was trained through its control layers."""
    name = f"{REFINER}.0.after_proj.weight"
    if checkpoint.sizes["depth"] != _VERSION_2_DEPTH or name not in checkpoint:
        return False
    return not checkpoint[name].float().any()


def _measure(probe: ShapeProbe) -> Sizes:
    refiner_controls = probe.has(f"{REFINER}.0.after_proj") or probe.has(f"{REFINER}.0.before_proj")
    return {
        **measure_blocks(probe, "control_layers", REFINER),
        "channels": probe.size(1, "control_all_x_embedder.2-1.weight") // _PATCH_PIXELS,
        "refiner_control": int(refiner_controls),
    }


def _control_stack(stack: str, count: int, sizes: Sizes) -> Shapes:
    """Return a stack of Z-Image's blocks, with a projection before the first and one after each."""
    width = sizes["width"]
    block = block_shapes(sizes) | biased("after_proj", width, width)
    return biased(f"{stack}.0.before_proj", width, width) | repeat(stack, count, block)


def _shapes(sizes: Sizes) -> Shapes:
    shapes = biased("control_all_x_embedder.2-1", sizes["width"], _PATCH_PIXELS * sizes["channels"])
    if sizes["refiner_control"]:
        shapes |= _control_stack(REFINER, sizes["refiners"], sizes)
    else:
        shapes |= repeat(REFINER, sizes["refiners"], block_shapes(sizes))
    return shapes | _control_stack("control_layers", sizes["depth"], sizes)


def _folders(checkpoint: CheckpointLike) -> tuple[Folder, ...]:
    sizes = checkpoint.sizes
    refiner = "control_layers" if refiner_is_idle(checkpoint) else REFINER
    spacing = round(_BASE_DEPTH / sizes["depth"])
    config = {
        "_class_name": "ZImageControlNetModel",
        **diffusers_sizes(sizes),
        "control_layers_places": [index * spacing for index in range(sizes["depth"])],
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
    published=(
        {**BLOCK_SIZES, "depth": 6, "channels": 16, "refiner_control": 0},
        {**BLOCK_SIZES, "depth": _VERSION_2_DEPTH, "channels": 33, "refiner_control": 1},
        {**BLOCK_SIZES, "depth": 3, "channels": 33, "refiner_control": 1},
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
