"""Take the wanted model out of a source, complete it and check it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Bytes
from ..core.wording import counted, first_few
from ..families import FAMILIES
from ..families.base import Family, Part, Sizes, Tokenizer
from ..families.checkpoint import Checkpoint
from ..families.generic import GENERIC
from ..families.gguf_tokenizer import tokenizer_in
from ..families.identify import check, is_stray
from ..families.settings import SETTINGS_FIELD, config_in_gguf, in_header, listed, sidecar_config, unusual
from ..families.survey import Contents, Found, survey
from ..files.sources import Source, find_sidecar
from ..files.stored import FileWeight, SourceFile
from ..quant.unreadable import refuse_unreadable
from ..recipe.metadata import inherited, provenance
from ..recipe.tree import FromFile
from .mismatch import what_is, wrong_kind
from .unknown import open_unknown, unknown_model

MAX_TOKENIZER_BYTES = 64 * 10**6


def names_of(families: Sequence[Family]) -> tuple[str, ...]:
    return tuple(family.name for family in families)


def open_model(recipe: FromFile, report: Report, contents: Contents | None = None, *, whole: bool = True) -> Checkpoint:
    """A checked model under our own names. With `whole` off, it may lack the part that another file can supply."""
    contents = contents or survey(recipe.source)
    families = [family for family in FAMILIES if family.name in recipe.take or not recipe.take]
    if contents.errors and not recipe.take:
        raise contents.errors[0]
    if (GENERIC in recipe.take or not recipe.take) and (unknown := unknown_model(contents)):
        if recipe.llm_adapter is not None:
            raise WeightloomError(f"{contents.name} is not a model that has an LLM adapter. Leave the adapter out.")
        return open_unknown(contents, unknown, report, diffusion_only=bool(recipe.take))
    if (found := contents.of(families)) is None:
        raise wrong_kind(contents, families)
    return _open_known(contents, found, recipe.llm_adapter, report, whole)


def _open_known(
    contents: Contents, found: Found, chosen_part: Source | None, report: Report, whole: bool
) -> Checkpoint:
    tensors, family = found.tensors, found.component.family
    refuse_unreadable({name: w for name, w in found.component.weights.items() if not family.extra_part(name)})
    weights = family.to_native(contents.name, found.component.weights)
    metadata, companions, used = inherited([tensors.metadata]), {}, [found]

    if family.companions.part is None and chosen_part is not None:
        raise WeightloomError(f"{contents.name} is {what_is(family)}, which has no LLM adapter. Leave the adapter out.")
    if (part := family.companions.part) and (piece := _find_part(contents, family, part, chosen_part)):
        used.append(piece)
        weights = {name: weight for name, weight in weights.items() if not name.startswith(part.prefix)}
        checked, _ = check(piece.tensors.name, part.family, piece.component.weights, report)
        weights |= {part.prefix + name: weight for name, weight in checked.items()}
        if (other := piece.tensors) is not tensors:
            report.note(f"The {part.label} comes from {other.name}.")
            companions["llm_adapter"] = provenance(other.files[-1].path.name, other.files, other.metadata)
            metadata = inherited([metadata], licences_from=[other.metadata])
    if (tokenizer := family.companions.tokenizer) and tokenizer.tensor not in weights:
        if inside := tokenizer_in(tensors.containers[0]):
            weights[tokenizer.tensor] = Bytes(inside)
        elif file := _sidecar_tokenizer(contents.path, tokenizer):
            weights[tokenizer.tensor] = FileWeight(file, tokenizer.tensor, "U8", (file.size,), 0)
            companions["tokenizer"] = provenance(file.name, [file], {})
        else:
            report.warn(missing_tokenizer(contents.name, tokenizer))

    weights, sizes = check(contents.name, family, weights, report)
    if part and whole and not part.is_in(weights):
        raise WeightloomError(f"{contents.name} has no {part.label}, and {part.if_missing}")
    metadata |= _tags(contents.name, found, report)
    _note_leftovers(contents, used, report)
    config_file, config = sidecar_config(tensors, family) or (None, config_in_gguf(tensors.metadata))
    metadata |= _settings(contents.name, found, sizes, config, report)
    if config_file and SETTINGS_FIELD in metadata:
        companions["config"] = provenance(config_file.name, [config_file], {})
    is_main = contents.of(FAMILIES[: FAMILIES.index(family)]) is None and unknown_model(contents) is None
    read = provenance(contents.path.name, tensors.files, tensors.metadata)
    recipe = FromFile(contents.path, () if is_main else (family.name,), chosen_part, read, companions)
    return Checkpoint(contents.name, weights, metadata, recipe, family, sizes)


def missing_tokenizer(name: str, tokenizer: Tokenizer) -> str:
    return f"{name} has no tokenizer inside it or beside it, and ComfyUI needs one. {tokenizer.if_missing}"


def _find_part(contents: Contents, family: Family, part: Part, chosen: Source | None) -> Found | None:
    if chosen is not None:
        other = survey(chosen)
        if found := other.of([part.family]):
            return found
        if other.of([family]):
            raise WeightloomError(f"{other.name} has no {part.label}. Choose a complete {family.label} file for it.")
        raise wrong_kind(other, [part.family])
    if found := contents.of([part.family]):
        return found
    sibling = find_sidecar(contents.path, *part.folders)
    return survey(sibling).of([part.family]) if sibling else None


def _sidecar_tokenizer(path: Path, tokenizer: Tokenizer) -> SourceFile | None:
    found = find_sidecar(path, *tokenizer.files)
    if found is None:
        return None
    file = SourceFile.at(found)
    # A sentencepiece model opens with its first piece, which an HTML page or an LFS pointer does not.
    if not 2 < file.size <= MAX_TOKENIZER_BYTES or file.read_bytes(0, 3)[::2] != b"\n\n":
        raise WeightloomError(f"{file.name}, beside {path.name}, is not a sentencepiece model. Download it again.")
    return file


def _settings(
    name: str, found: Found, sizes: Sizes, config: Mapping[str, Any] | None, report: Report
) -> dict[str, str]:
    """The metadata that carries whatever is unusual in a source's settings."""
    family, metadata = found.component.family, found.tensors.metadata
    parts = [
        part for part in family.config.implied if any(key.startswith(f"{part}.") for key in found.component.weights)
    ]
    implied = {key: value for part in parts for key, value in family.config.implied[part].items()}
    settings = unusual(name, family, sizes, {**implied, **in_header(name, metadata), **(config or {})})
    if settings:
        how = "assumed from its vision part" if settings == implied and config is None else "as its config says"
        report.note(f"{name} has {listed(settings)}, {how}.")
    elif config is None and "rope_theta" in (usual := family.config.settings(sizes)) and family.kind == "text_encoder":
        report.note(
            f"{name} has no config, so {family.label}'s usual rope_theta, {usual['rope_theta']:,.0f}, is assumed."
        )
    return {SETTINGS_FIELD: json.dumps(settings)} if settings else {}


def _tags(name: str, found: Found, report: Report) -> dict[str, str]:
    """The family's identifying metadata, unless the source may be the model that it tells it from."""
    family, metadata = found.component.family, found.tensors.metadata

    def carries(key: str, value: str) -> bool:
        return "".join(value.split()).strip("{}").rpartition("{")[2] in "".join(metadata.get(key, "").split())

    if found.component.layout != "native" or all(carries(key, value) for key, value in family.detection.tags.items()):
        return dict(family.detection.tags)
    report.warn(
        f"{name} has {family.label}'s tensors but not its metadata, so it may be {family.detection.without_tags}. "
        "ComfyUI will take it, and anything made from it, for that."
    )
    return {}


def _note_leftovers(contents: Contents, used: list[Found], report: Report) -> None:
    others = [found.component.family for found in contents.found if not any(found is one for one in used)]
    if labels := [family.label for family in others if family.kind != "adapter"]:
        report.note(f"{contents.name} also holds {first_few(labels)}, not used here.")
    if strays := [name for name in used[0].tensors.weights if is_stray(name)]:
        report.note(f"Dropped {counted(len(strays), 'stray buffer')}: {first_few(strays, 2)}.")
    with_models = [found.tensors for found in contents.found]
    beside_them = [
        name for one in contents.opened if any(one.tensors is t for t in with_models) for name in one.outside
    ]
    unused = tuple(f".{start}" for found in contents.found for start in found.component.family.naming.unused)
    outside = [name for name in beside_them if not any(start in f".{name}" for start in unused)]
    if len(outside) < len(beside_them):
        report.note("Left out lm_head, which a text encoder does not use.")
    if outside:
        report.warn(
            f"{contents.name} has {counted(len(outside), 'tensor')} outside any model that Weightloom knows, "
            f"not used here: {first_few(outside, 2)}."
        )
