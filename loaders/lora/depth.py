"""Move a LoRA between Anima's depths. By name, a 28-block LoRA matches a 40-block model, on the wrong blocks."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ..core.errors import WeightloomError
from ..core.report import Report
from ..families.base import Depths, Family
from ..files.shards import Tensors
from .conventions import flatten
from .names import is_text_module, recognise

DEPTH_FIELD = "ss_num_blocks"
_MAIN_BLOCK = re.compile(r"((?:transformer_)?blocks_)([0-9]{1,4})(_.+)")
_ANY_MAIN_BLOCK = re.compile(r"(?:(?:transformer_)?blocks|layers)_([0-9]{1,4})_")
_FEWEST_TELLING_HOLES = 2


class _BlockName(NamedTuple):
    """The flattened name of a module in a main block, cut around the block's number."""

    before: str
    block: int
    after: str


def _in_main_blocks(names: list[str]) -> dict[str, _BlockName]:
    """Those modules that are in a main block, each with its name cut up."""
    block_names = {}
    for name in names:
        ending = recognise(name).ending
        match = _MAIN_BLOCK.fullmatch(ending)
        if match:
            wrapper = flatten(name).removesuffix(ending)
            block_names[name] = _BlockName(wrapper + match[1], int(match[2]), match[3])
    return block_names


def guess_depth(blocks: set[int], model_depth: int, depths: Depths) -> int:
    """The depth that a LoRA of these blocks is for: the first known one that has them all, or else the model's."""
    deep_enough = [depth for depth in depths.known if max(blocks) < depth]
    guess = deep_enough[0] if deep_enough else model_depth
    for deeper in depths.known:
        if guess < deeper <= model_depth and _was_remapped_to(deeper, blocks, depths):
            return deeper
    return guess


def _was_remapped_to(depth: int, blocks: set[int], depths: Depths) -> bool:
    """Whether the blocks have holes exactly where this depth's new ones are, as a remapped LoRA of early blocks has."""
    span = set(range(min(blocks), max(blocks) + 1))
    holes = span - blocks
    if len(holes) < _FEWEST_TELLING_HOLES:
        return False
    for shallower in depths.known:
        if shallower >= depth:
            continue
        block_map = depths.block_map(shallower, depth) or {}
        inserted = set(range(depth)) - set(block_map.values())
        if holes == span & inserted:
            return True
    return False


def _depth_in_header(source: str, metadata: Mapping[str, str], blocks: set[int], report: Report) -> int | None:
    """The depth that the header states, or None if it states none, or one that the blocks contradict."""
    text = metadata.get(DEPTH_FIELD, "").strip()
    if not re.fullmatch("[0-9]{1,4}", text):
        return None
    if max(blocks) >= int(text):  # as when a tool has remapped it and kept the header
        report.note(f"The header of {source} says {text} blocks, but it uses block {max(blocks)}, so that was ignored.")
        return None
    return int(text)


def _lora_depth(
    tensors: Tensors, blocks: set[int], chosen: int | None, model_depth: int, depths: Depths, report: Report
) -> tuple[int, str]:
    """The depth that a LoRA is for, and a few words for the report on how that is known."""
    if chosen:
        return chosen, "as you set"
    stated = _depth_in_header(tensors.name, tensors.metadata, blocks, report)
    if stated:
        return stated, "as its header says"
    guess = guess_depth(blocks, model_depth, depths)
    return guess, "judged by the blocks that it uses; set its depth if that is wrong"


def depth_of(tensors: Tensors, names: list[str], chosen: int | None, depths: Depths) -> int | None:
    """The depth that a LoRA is for, with no model to go by. None for a LoRA of no main block."""
    blocks = {name.block for name in _in_main_blocks(names).values()}
    if not blocks:
        return None
    deepest = max(*depths.known, max(blocks) + 1)
    depth, _ = _lora_depth(tensors, blocks, chosen, deepest, depths, Report())
    return depth


def possible_depths(names: list[str], family: Family | None) -> set[int]:
    """How many blocks the model for a LoRA of these modules may have: as many as it uses, or a published number."""
    depths = {sizes["depth"] for sizes in family.published if "depth" in sizes} if family else set()
    found = [_ANY_MAIN_BLOCK.match(recognise(name).ending) for name in names if not is_text_module(name)]
    blocks = [int(match[1]) for match in found if match]
    return depths | {max(blocks) + 1} if blocks else depths


def remap(
    tensors: Tensors, names: list[str], chosen: int | None, model_depth: int, depths: Depths, report: Report
) -> dict[str, str | None]:
    """The new name of each module that moves, or None if the model has no such block.

    `chosen` is the depth that the user set for the LoRA, if any.
    """
    block_names = _in_main_blocks(names)
    if not block_names:
        return {}
    if not chosen and model_depth not in depths.known:
        return {}
    source = tensors.name
    blocks = {name.block for name in block_names.values()}
    depth, how = _lora_depth(tensors, blocks, chosen, model_depth, depths, report)
    block_map = depths.block_map(depth, model_depth)

    if block_map is None:
        cause = f"no block map leads from there to {model_depth}"
        if chosen:
            raise _wrong_depth(source, depth, cause)
        report.warn(
            f"{source} is for {depth} blocks ({how}), and {cause}. It was applied to the blocks of the same numbers."
        )
        return {}
    if chosen and max(blocks) >= depth:
        raise _wrong_depth(source, depth, f"it uses block {max(blocks)}")
    if depth == model_depth:
        if depth != depths.known[0]:
            report.note(f"{source} is already for {depth} blocks ({how}), so it was not remapped.")
        return {}

    report.note(f"{source} is for {depth} blocks ({how}) and was remapped onto this model's {model_depth}.")
    depths.note_caveats(report, depth, model_depth)
    return {name: _moved(block_name, block_map) for name, block_name in block_names.items()}


def _wrong_depth(source: str, depth: int, cause: str) -> WeightloomError:
    return WeightloomError(f"{source} cannot be taken for {depth} blocks: {cause}. Set its depth to auto.")


def _moved(name: _BlockName, block_map: Mapping[int, int]) -> str | None:
    if name.block not in block_map:
        return None
    return f"{name.before}{block_map[name.block]}{name.after}"
