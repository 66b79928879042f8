"""Take the wanted model out of a source, complete it and check it."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..core.errors import SEE_ITS_PAGE, OtherKindError, WeightloomError
from ..core.report import Report
from ..core.weights import Bytes, Weight
from ..core.wording import counted, first_few
from ..families import FAMILIES
from ..families.base import Family, Part, Sizes, Tokenizer
from ..families.checkpoint import Checkpoint
from ..families.generic import GENERIC, GENERIC_ENCODERS
from ..families.gguf_tokenizer import tokenizer_in
from ..families.identify import check, is_stray
from ..families.settings import SETTINGS_FIELD, config_in_gguf, in_header, listed, sidecar_config, unusual
from ..families.survey import Contents, Found, survey
from ..files.sources import Source, find_sidecar
from ..files.stored import FileWeight, SourceFile
from ..quant.unreadable import refuse_unreadable
from ..recipe.metadata import inherited, provenance, provenance_of
from ..recipe.tree import FromFile, Provenance
from .mismatch import what_is, wrong_kind
from .unknown import open_encoders, open_unknown, unknown_model

MAX_TOKENIZER_BYTES = 64 * 10**6
# A sentencepiece model is a protobuf that opens with the tag of a piece, its length, and the tag of its text.
_OPENING_BYTES = 3
_FIRST_FIELD_TAG = 0x0A
_OTHER_MODELS = ("cond_stage_model", "text_encoders", "first_stage_model", "vae")
"""Where an all-in-one file has its text encoder and its VAE."""


@dataclass
class _Assembly:
    """A model while it is being completed from other files."""

    weights: dict[str, Weight]
    metadata: dict[str, str]
    companions: dict[str, Provenance]
    """The other files that went into it, by role."""
    used: list[Found]
    """The components that went into it, the model itself first."""


def names_of(families: Sequence[Family]) -> tuple[str, ...]:
    """Return what a recipe's `take` calls these families."""
    return tuple(family.name for family in families)


def open_model(recipe: FromFile, report: Report, contents: Contents | None = None, *, whole: bool = True) -> Checkpoint:
    """Return a checked model under our own names.

    With `whole` off, it may lack the part that another file can supply.
    """
    contents = contents or survey(recipe.source)
    takes_anything = not recipe.take
    if takes_anything and contents.errors:
        raise contents.errors[0]

    if takes_anything or GENERIC in recipe.take:
        unknown = unknown_model(contents)
        if unknown is not None:
            if recipe.llm_adapter is not None:
                raise WeightloomError(f"{contents.name} is not a model that has an LLM adapter. Leave the adapter out.")
            return open_unknown(contents, unknown, report, diffusion_only=not takes_anything)

    families = [family for family in FAMILIES if takes_anything or family.name in recipe.take]
    model = contents.of(families)
    if model is not None:
        is_for_copying = takes_anything or GENERIC in recipe.take
        return _open_known(contents, model, recipe.llm_adapter, report, whole=whole, is_for_copying=is_for_copying)
    if GENERIC_ENCODERS in recipe.take:
        encoders = open_encoders(contents, report)
        if encoders is not None:
            return encoders
    raise wrong_kind(contents, families)


def _open_known(
    contents: Contents, model: Found, chosen_part: Source | None, report: Report, *, whole: bool, is_for_copying: bool
) -> Checkpoint:
    family = model.component.family
    tensors = model.tensors
    refuse_unreadable({name: weight for name, weight in model.component.weights.items() if not family.extra_part(name)})
    assembly = _Assembly(
        weights=family.to_native(contents.name, model.component.weights),
        metadata=inherited([tensors.metadata]),
        companions={},
        used=[model],
    )
    beside = _parts_beside(contents, model)
    assembly.weights |= beside
    own_parts = _in_place_of_its_part(contents, model, assembly.weights)
    is_copied_as_it_is = bool(own_parts) and is_for_copying and chosen_part is None
    if not is_copied_as_it_is:
        _add_part(assembly, contents, model, chosen_part, report)
    _add_tokenizer(assembly, contents, model, report)

    weights, sizes = check(contents.name, family, assembly.weights, report)
    part = family.companions.part
    if part and not part.is_in(weights):
        instead = f"{contents.name} has no {part.label}, but has {first_few(own_parts)}, which may do that job."
        if is_copied_as_it_is:
            report.note(f"{instead} None was added, so it needs the nodes that its source does.")
        elif whole and own_parts:
            raise WeightloomError(f"{instead} ComfyUI cannot run that. {SEE_ITS_PAGE}")
        elif whole:
            raise OtherKindError(f"{contents.name} has no {part.label}.", part.if_missing())

    assembly.metadata |= _identifying_tags(contents.name, model, report)
    _note_leftovers(contents, assembly.used, beside, report)
    _add_settings(assembly, contents.name, model, sizes, report)

    take = () if _is_main_model(contents, family) else (family.name,)
    read = provenance_of(contents.path.name, tensors)
    recipe = FromFile(contents.path, take=take, llm_adapter=chosen_part, read=read, companions=assembly.companions)
    unprefixed = tuple({f"{name.partition('.')[0]}." for name in beside})
    return Checkpoint(
        contents.name, weights, assembly.metadata, recipe, family=family, sizes=sizes, unprefixed=unprefixed
    )


def _lacks_its_part(contents: Contents, model: Found) -> bool:
    part = model.component.family.companions.part
    return part is not None and contents.of([part.family]) is None and not part.is_in(model.component.weights)


def _parts_beside(contents: Contents, model: Found) -> dict[str, Weight]:
    """The tensors outside the prefix of a model that lacks its part. Its own conditioner may be there."""
    if not _lacks_its_part(contents, model) or len(contents.opened) > 1:
        return {}
    (opened,) = contents.opened
    inside = {name.partition(".")[0] for name in model.component.weights}
    beside = {}
    for name in opened.outside:
        module = model.component.family.extra_part(name)
        if module and module != name and module not in (*inside, *_OTHER_MODELS):
            beside[name] = opened.weights[name]
    return beside


def _in_place_of_its_part(contents: Contents, model: Found, weights: Mapping[str, Weight]) -> list[str]:
    """The extra parts of a model that lacks its usual one. In a pipeline, that is in a folder of its own."""
    if not _lacks_its_part(contents, model) or model.component.layout != "native":
        return []
    return list(dict.fromkeys(filter(None, map(model.component.family.extra_part, weights))))


def _is_main_model(contents: Contents, family: Family) -> bool:
    """True if this family's model is the one that a recipe gets from the source when it names no family."""
    preferred_families = FAMILIES[: FAMILIES.index(family)]
    return contents.of(preferred_families) is None and unknown_model(contents) is None


def _add_part(assembly: _Assembly, contents: Contents, model: Found, chosen: Source | None, report: Report) -> None:
    """Put in the part that may come from another file, in place of any that the model has."""
    family = model.component.family
    part = family.companions.part
    if part is None:
        if chosen is not None:
            raise WeightloomError(
                f"{contents.name} is {what_is(family)}, which has no LLM adapter. Leave the adapter out."
            )
        return
    supplier = _find_part(contents, family, part, chosen)
    if supplier is None:
        return

    tensors = supplier.tensors
    part_weights, _ = check(tensors.name, part.family, supplier.component.weights, report)
    assembly.weights = {name: weight for name, weight in assembly.weights.items() if not name.startswith(part.prefix)}
    assembly.weights |= {part.prefix + name: weight for name, weight in part_weights.items()}
    assembly.used.append(supplier)
    if tensors is not model.tensors:
        report.note(f"The {part.label} comes from {tensors.name}.")
        assembly.companions["llm_adapter"] = provenance_of(tensors.files[-1].path.name, tensors)
        assembly.metadata = inherited([assembly.metadata], licences_from=[tensors.metadata])


def _find_part(contents: Contents, family: Family, part: Part, chosen: Source | None) -> Found | None:
    """Look for the part in the chosen file if there is one, or else in the source and then in a sidecar folder."""
    if chosen is not None:
        return _part_in_chosen_file(survey(chosen), family, part)
    in_source = contents.of([part.family])
    if in_source is not None:
        return in_source
    sidecar = find_sidecar(contents.path, *part.folders)
    if sidecar is None:
        return None
    return survey(sidecar).of([part.family])


def _part_in_chosen_file(chosen: Contents, family: Family, part: Part) -> Found:
    supplier = chosen.of([part.family])
    if supplier is not None:
        return supplier
    if chosen.of([family]):
        raise WeightloomError(f"{chosen.name} has no {part.label}. Choose a complete {family.label} file for it.")
    raise wrong_kind(chosen, [part.family])


def _add_tokenizer(assembly: _Assembly, contents: Contents, model: Found, report: Report) -> None:
    """Add the tokenizer's tensor if the model needs one and lacks it, from GGUF's fields or else from a sidecar."""
    tokenizer = model.component.family.companions.tokenizer
    if tokenizer is None or tokenizer.tensor in assembly.weights:
        return
    embedded = tokenizer_in(model.tensors.containers[0])
    if embedded:
        assembly.weights[tokenizer.tensor] = Bytes(embedded)
        return
    file = _sidecar_tokenizer(contents.path, tokenizer)
    if file is None:
        report.warn(missing_tokenizer(contents.name, tokenizer))
        return
    assembly.weights[tokenizer.tensor] = FileWeight(file, tokenizer.tensor, "U8", (file.size,), 0)
    assembly.companions["tokenizer"] = provenance(file.name, [file], {})


def missing_tokenizer(name: str, tokenizer: Tokenizer) -> str:
    """Return the message for a text encoder that has no tokenizer."""
    return f"{name} has no tokenizer inside it or beside it, and ComfyUI needs one. {tokenizer.if_missing}"


def _sidecar_tokenizer(path: Path, tokenizer: Tokenizer) -> SourceFile | None:
    sidecar = find_sidecar(path, *tokenizer.files)
    if sidecar is None:
        return None
    file = SourceFile.at(sidecar)
    if not _is_sentencepiece(file):
        raise WeightloomError(f"{file.name}, beside {path.name}, is not a sentencepiece model. Download it again.")
    return file


def _is_sentencepiece(file: SourceFile) -> bool:
    """True if the file opens with a first piece, which an HTML page or an LFS pointer does not."""
    if not _OPENING_BYTES <= file.size <= MAX_TOKENIZER_BYTES:
        return False
    piece_tag, _length, text_tag = file.read_bytes(0, _OPENING_BYTES)
    return piece_tag == _FIRST_FIELD_TAG and text_tag == _FIRST_FIELD_TAG


def _add_settings(assembly: _Assembly, source: str, model: Found, sizes: Sizes, report: Report) -> None:
    """Carry whatever is unusual in the source's settings in the metadata."""
    sidecar = sidecar_config(model.tensors, model.component.family)
    config = sidecar.fields if sidecar else config_in_gguf(model.tensors.metadata)
    settings = _unusual_settings(source, model, sizes, config, report)
    if settings:
        assembly.metadata[SETTINGS_FIELD] = json.dumps(settings)
        if sidecar:
            assembly.companions["config"] = provenance(sidecar.file.name, [sidecar.file], {})


def _unusual_settings(
    source: str, model: Found, sizes: Sizes, config: Mapping[str, Any] | None, report: Report
) -> dict[str, Any]:
    """Return and report the settings that are not the family's own. The config outranks the header."""
    family = model.component.family
    implied = _implied_settings(model)
    stated = {**implied, **in_header(source, model.tensors.metadata), **(config or {})}
    settings = unusual(source, family, sizes, stated)
    if settings:
        is_assumed = config is None and settings == implied
        how = "assumed from its vision part" if is_assumed else "as its config says"
        report.note(f"{source} has {listed(settings)}, {how}.")
    elif config is None and family.kind == "text_encoder":
        usual = family.config.settings(sizes)
        if "rope_theta" in usual:
            report.note(
                f"{source} has no config, so {family.label}'s usual rope_theta, {usual['rope_theta']:,.0f}, is assumed."
            )
    return settings


def _implied_settings(model: Found) -> dict[str, Any]:
    """Return the settings of the variant that the model's extra parts show it to be."""
    implied: dict[str, Any] = {}
    for part, settings in model.component.family.config.implied.items():
        if any(name.startswith(f"{part}.") for name in model.component.weights):
            implied.update(settings)
    return implied


def _identifying_tags(source: str, model: Found, report: Report) -> dict[str, str]:
    """Return the metadata that tells the family from another model, unless the source may be that other model."""
    family = model.component.family
    tags = family.detection.tags
    has_tags = all(_has_tag(model.tensors.metadata, key, value) for key, value in tags.items())
    if has_tags or model.component.layout != "native":
        return dict(tags)
    report.warn(
        f"{source} has {family.label}'s tensors but not its metadata, so it may be {family.detection.without_tags}. "
        "ComfyUI will take it, and anything made from it, for that."
    )
    return {}


def _has_tag(metadata: Mapping[str, str], key: str, tag_json: str) -> bool:
    """True if a header field has the innermost entry of the tag's JSON in it, however it is spaced."""
    innermost_entry = _without_spaces(tag_json).strip("{}").rpartition("{")[2]
    return innermost_entry in _without_spaces(metadata.get(key, ""))


def _without_spaces(text: str) -> str:
    return "".join(text.split())


def _note_leftovers(contents: Contents, used: list[Found], carried: Collection[str], report: Report) -> None:
    """Report whatever the source holds that did not go into the model."""
    _note_other_models(contents, used, report)
    strays = [name for name in used[0].tensors.weights if is_stray(name)]
    if strays:
        report.note(f"Dropped {counted(len(strays), 'stray buffer')}: {first_few(strays, 2)}.")
    _note_tensors_outside_models(contents, carried, report)


def _note_other_models(contents: Contents, used: list[Found], report: Report) -> None:
    labels = []
    for model in contents.found:
        family = model.component.family
        is_used = any(model is used_model for used_model in used)
        if not is_used and family.kind != "adapter":
            labels.append(family.label)
    if labels:
        report.note(f"{contents.name} also holds {first_few(labels)}, not used here.")


def _note_tensors_outside_models(contents: Contents, carried: Collection[str], report: Report) -> None:
    """Report the tensors that share a file with a known model and belong to none."""
    outside = []
    for opened in contents.opened:
        if any(opened.tensors is model.tensors for model in contents.found):
            outside += [name for name in opened.outside if name not in carried]

    unused_starts: list[str] = []
    for model in contents.found:
        unused_starts += model.component.family.naming.unused
    unknown = [name for name in outside if not _has_part_starting(name, unused_starts)]

    if len(unknown) < len(outside):
        report.note("Left out lm_head, which a text encoder does not use.")
    if unknown:
        report.warn(
            f"{contents.name} has {counted(len(unknown), 'tensor')} outside any model that Weightloom knows, "
            f"not used here: {first_few(unknown, 2)}."
        )


def _has_part_starting(name: str, starts: list[str]) -> bool:
    """True if the name has one of `starts` at its beginning or after any dot."""
    return any(f".{start}" in f".{name}" for start in starts)
