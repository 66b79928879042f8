"""Rules for a model of no known family, worked out from its names and shapes alone."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from ..core.numbers import MAX_BLOCKS
from ..core.report import Report
from ..core.weights import Shape
from ..core.wording import counted, first_few
from .base import Blocks, Config, Detection, Family, GgufNaming, Sizes

GENERIC = "generic"
# What ComfyUI finds a diffusion model under, and what an all-in-one file has beside it.
DIFFUSION_PREFIXES = ("model.diffusion_model.", "model.model.", "diffusion_model.", "net.")
_OTHER_COMPONENTS = ("first_stage_model.", "vae.", "cond_stage_model.", "conditioner.", "text_encoders.", "embedder.")

_IN_A_STACK = re.compile(r"(?P<stack>.+?)\.(?P<number>[0-9]{1,6})\.(?P<rest>.+)", re.DOTALL)
_MAIN_SHARE = 0.05  # of all the stacks' parameters; a smaller stack is a refiner or the like
# The order in which data passes through stacks, which a file's sorted names do not show.
_ORDER = (("input", "down", "encoder", "double", "joint"), (), ("mid",), ("output", "up", "decoder", "single"))
_LEFT_ALONE = {
    "embedding": re.compile(r"emb|^pos|bias|table|^wte$|^wpe$"),
    "modulation": re.compile(r"^mod$|modulat|ada(ln)?$|^time|^film"),
    "norm": re.compile(r"norm|^ln[0-9]*$"),
    "router": re.compile(r"^router$"),
}
_TABLE = re.compile(r"(^|\.)(embed|embed_tokens|shared|wte|wpe|\w*_embeddings|token_embedding|\w*_bias)\.weight$")
_IN_A_FIRST_BLOCK = re.compile(r"(blocks?|layers)\.0\.")
# GGUF's name for a model, and a name that gives it away. The first to be found counts.
_ARCHITECTURES = {
    "hyvid": "txt_in.individual_token_refiner.",
    "flux": "double_blocks.",
    "sd3": "joint_blocks.",
    "aura": "double_layers.",
    "hidream": "double_stream_blocks.",
    "qwen_image": "transformer_blocks.0.img_mod.",
    "ltxv": "patchify_proj.",
    "wan": "head.modulation",
    "lumina2": "cap_embedder.",
    "cosmos": "blocks.0.adaln_modulation_mlp.",
    "sdxl": "label_emb.",
    "sd1": "input_blocks.",
}
_MIN_SIDE, _MIN_ELEMENTS = 32, 4096
# diffusers layouts whose weights ComfyUI renames and fuses on loading, leaving their scales behind.
_CONVERTED_BY_HOST = ("single_transformer_blocks.", "down_blocks.", "pos_embed.proj.")


@dataclass(frozen=True, eq=False)
class _Generic(Family):
    diffusion_prefix: str = ""
    """Where the diffusion model is in an all-in-one file."""
    block_count: int = 0
    left_alone: Mapping[str, str] = field(default_factory=dict)
    """Why each matrix or convolution is not quantised."""
    quantised: Collection[str] = ()

    is_generic: ClassVar[bool] = True

    def may_quantise(self, name: str) -> bool:
        return name in self.quantised

    def may_pack(self, name: str) -> bool:
        return not _IN_A_FIRST_BLOCK.search(name)

    def explain_quantising(self, source: str, report: Report) -> None:
        if not self.quantised:
            report.warn(f"{source} has no large matrices in repeated blocks, so nothing in it was quantised.")
            return
        reasons = ", ".join(f"{count} {reason}" for reason, count in Counter(self.left_alone.values()).most_common())
        report.note(
            f"Weightloom does not know this model, so a generic rule chose the {counted(len(self.quantised), 'layer')} "
            f"to quantise: the large matrices in {first_few(self._stack_names(), 6)}. "
            f"It left alone all norms and biases{', and these layers: ' * bool(reasons)}{reasons}."
        )
        if any(name.startswith(_CONVERTED_BY_HOST) for name in (*self.quantised, *self.left_alone)):
            report.warn(
                f"{source} has diffusers' names, and ComfyUI drops the scales when it converts such a file. "
                "For ComfyUI, load the source there and use Save Model."
            )

    def lora_names(self, names: Iterable[str]) -> dict[str, str]:
        return {
            name: name.removeprefix(self.diffusion_prefix)
            for name in names
            if _is_diffusion(name, self.diffusion_prefix)
        }

    def describe(self, sizes: Sizes) -> list[str]:
        facts = ["All-in-one checkpoint" if self.diffusion_prefix else self.label]
        return facts + [counted(self.block_count, "block")] * bool(self.block_count)

    def _stack_names(self) -> list[str]:
        return [stack.removeprefix(self.diffusion_prefix) for stack in (self.blocks.stack, *self.blocks.later_stacks)]

    def numbering(self) -> str:
        """Which numbers each stack's blocks have in block weights."""
        firsts = [0, *self.blocks.later_stacks.values(), self.block_count]
        ranges = zip(self._stack_names(), firsts, firsts[1:], strict=False)
        return ", ".join(f"{first}-{following - 1} are {name}" for name, first, following in ranges)


def block_numbering(family: Family) -> str:
    return family.numbering() if isinstance(family, _Generic) and family.blocks.later_stacks else ""


def is_all_in_one(family: Family) -> bool:
    return isinstance(family, _Generic) and bool(family.diffusion_prefix)


def diffusion_prefix(names: Collection[str]) -> str:
    return next((prefix for prefix in DIFFUSION_PREFIXES if any(name.startswith(prefix) for name in names)), "")


def is_marker(name: str) -> bool:
    """A tensor beside the diffusion model that tells ComfyUI how to sample it."""
    return name in ("v_pred", "ztsnr") or name.startswith(("edm_vpred.", "edm_mean", "edm_std"))


def is_table(name: str) -> bool:
    """Whether a matrix is looked up in, and not multiplied by."""
    return bool(_TABLE.search(name))


def _is_diffusion(name: str, prefix: str) -> bool:
    return name.startswith(prefix) if prefix else not name.startswith(_OTHER_COMPONENTS)


def _words(name: str) -> list[str]:
    return re.split(r"[._]", name.lower())


def _place_in_order(stack: str) -> tuple[int, str]:
    words = _words(stack)
    places = (place for place, starts in enumerate(_ORDER) if any(word.startswith(starts) for word in words))
    return next(places, 1), stack


def _stacks(shapes: Mapping[str, Shape], prefix: str) -> tuple[dict[str, int], list[str]]:
    """The main stacks in order, with their lengths; and the others."""
    lengths: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    has_layers = set()
    for name, shape in shapes.items():
        if _is_diffusion(name, prefix) and (found := _IN_A_STACK.fullmatch(name)) and int(found["number"]) < MAX_BLOCKS:
            stack = found["stack"]
            lengths[stack] = max(lengths[stack], int(found["number"]) + 1)
            sizes[stack] += math.prod(shape)
            if any(not part.isdigit() for part in found["rest"].split(".")[:-1]):  # unlike a Sequential's members
                has_layers.add(stack)
    stacks = sorted(
        (stack for stack in has_layers if "emb" not in stack.removeprefix(prefix).lower()), key=_place_in_order
    )
    least = _MAIN_SHARE * sum(sizes[stack] for stack in stacks)
    main = {stack: lengths[stack] for stack in stacks if sizes[stack] >= least}
    return main, [stack for stack in stacks if stack not in main]


def _why_left_alone(name: str, shape: Shape, main: Iterable[str], prefix: str) -> str | None:
    if not _is_diffusion(name, prefix):
        return "of other components"
    stack = next((stack for stack in main if name.startswith(stack + ".")), None)
    if stack is None:
        return "outside the blocks"
    inside = name.removeprefix(stack).removesuffix(".weight")
    for reason, pattern in _LEFT_ALONE.items():
        if any(pattern.search(word) for word in _words(inside)):
            return f"for {reason}s"
    if inside.endswith(".gate"):
        return "for routers"
    if len(shape) != 2 or not name.endswith(".weight"):
        return "convolutions and tables"
    return "small ones" if min(shape) < _MIN_SIDE or math.prod(shape) < _MIN_ELEMENTS else None


def generic_family(shapes: Mapping[str, Shape]) -> Family:
    prefix = diffusion_prefix(shapes)
    main, minor = _stacks(shapes, prefix)
    firsts, blocks = {}, 0
    for stack, length in main.items():
        firsts[stack], blocks = blocks, blocks + length
    reasons = {name: _why_left_alone(name, shape, main, prefix) for name, shape in shapes.items() if len(shape) > 1}
    first_stack = next(iter(main), "")
    found = (label for label, start in _ARCHITECTURES.items() if any(name.startswith(start) for name in shapes))
    return _Generic(
        name=GENERIC,
        label="Unknown model",
        kind="model",
        measure=lambda probe: {},
        shapes=lambda sizes: dict(shapes),
        published=(),
        remedy="use the stock loader",
        diffusion_prefix=prefix,
        block_count=blocks,
        left_alone={name: reason for name, reason in reasons.items() if reason},
        quantised=frozenset(name for name, reason in reasons.items() if reason is None),
        detection=Detection(anchors=()),
        blocks=Blocks(
            stack=first_stack,
            later_stacks={stack: first for stack, first in firsts.items() if stack != first_stack},
            groups={stack.removeprefix(prefix).lower(): (stack + ".",) for stack in (*main, *minor)},
        ),
        gguf=GgufNaming(architecture=next(found, "")),
        config=Config(folders=lambda checkpoint: ()),
    )
