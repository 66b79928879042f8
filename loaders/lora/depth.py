"""Move a LoRA between Anima's depths. By name, a 28-block LoRA matches a 40-block model, on the wrong blocks."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ..core.errors import WeightloomError
from ..core.report import Report
from ..families.base import Depths
from ..files.shards import Tensors
from .names import flatten, recognise

DEPTH_FIELD = "ss_num_blocks"
_MAIN_BLOCK = re.compile(r"((?:transformer_)?blocks_)([0-9]{1,4})(_.+)")


def _split(name: str) -> tuple[str, int, str] | None:
    """What comes before a main block's number, the number, and what comes after."""
    ending = recognise(name)[0]
    match = _MAIN_BLOCK.fullmatch(ending)
    return (flatten(name).removesuffix(ending) + match[1], int(match[2]), match[3]) if match else None


def guess_depth(blocks: set[int], model_depth: int, depths: Depths) -> int:
    depth = next((depth for depth in depths.known if max(blocks) < depth), model_depth)
    # A LoRA of early blocks that was remapped already has holes exactly where the new blocks are.
    span = set(range(min(blocks), max(blocks) + 1))
    for deeper in (other for other in depths.known if depth < other <= model_depth):
        for shallower in (other for other in depths.known if other < deeper):
            inserted = set(range(deeper)) - set((depths.block_map(shallower, deeper) or {}).values())
            if len(span - blocks) >= 2 and span - blocks == span & inserted:
                return deeper
    return depth


def _depth_in_header(source: str, metadata: Mapping[str, str], blocks: set[int], report: Report) -> int | None:
    text = metadata.get(DEPTH_FIELD, "").strip()
    if not re.fullmatch("[0-9]{1,4}", text):
        return None
    if max(blocks) >= int(text):  # as when a tool has remapped it and kept the header
        report.note(f"The header of {source} says {text} blocks, but it uses block {max(blocks)}, so that was ignored.")
        return None
    return int(text)


def depth_of(tensors: Tensors, names: list[str], chosen: int | None, depths: Depths) -> int | None:
    """With no model to go by. None for a LoRA of no main block."""
    if not (blocks := {found[1] for name in names if (found := _split(name))}):
        return None
    stated = chosen or _depth_in_header(tensors.name, tensors.metadata, blocks, Report())
    return stated or guess_depth(blocks, max(*depths.known, max(blocks) + 1), depths)


def remap(
    tensors: Tensors, names: list[str], chosen: int | None, model_depth: int, depths: Depths, report: Report
) -> dict[str, str | None]:
    """The new name of each module that moves, or None if the model has no such block."""
    source, parts = tensors.name, {name: found for name in names if (found := _split(name))}
    if not parts or (not chosen and model_depth not in depths.known):
        return {}
    blocks = {block for _, block, _ in parts.values()}
    if chosen:
        depth, how = chosen, "as you set"
    elif stated := _depth_in_header(source, tensors.metadata, blocks, report):
        depth, how = stated, "as its header says"
    else:
        depth = guess_depth(blocks, model_depth, depths)
        how = "judged by the blocks that it uses; set its depth if that is wrong"
    places = depths.block_map(depth, model_depth)
    if places is None and not chosen:
        report.warn(
            f"{source} is for {depth} blocks ({how}), and no block map leads from there to {model_depth}. "
            "It was applied to the blocks of the same numbers."
        )
        return {}
    if places is None or (chosen and max(blocks) >= depth):
        cause = f"it uses block {max(blocks)}" if places else f"no block map leads from there to {model_depth}"
        raise WeightloomError(f"{source} cannot be taken for {depth} blocks: {cause}. Set its depth to auto.")
    if depth == model_depth:
        if depth != depths.known[0]:
            report.note(f"{source} is already for {depth} blocks ({how}), so it was not remapped.")
        return {}
    report.note(f"{source} is for {depth} blocks ({how}) and was remapped onto this model's {model_depth}.")
    depths.note_caveats(report, depth, model_depth)
    return {
        name: f"{before}{places[block]}{after}" if block in places else None
        for name, (before, block, after) in parts.items()
    }
