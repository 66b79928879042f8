"""Find the models among a file's names, and check one of them tensor by tensor."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..core.errors import OtherKindError, WeightloomError
from ..core.report import Report
from ..core.weights import Shape, Weight, reshaped
from ..core.wording import counted, first_few
from ..quant.unreadable import refuse_unreadable
from . import FAMILIES
from .attention_config import is_attention_config
from .base import Family, Sizes, template
from .layout import NATIVE, not_as_published
from .relatives import relative_in
from .shapes import ShapeProbe, Shapes

# Buffers that tools save by accident. Z-Image's norm_final is junk that may hold NaN.
_STRAY = re.compile(
    r"(?:.*\.)?(?:model_sampling\.\w+|pos_embedder\.(?:seq|dim_\w+_range)|inv_freq|norm_final\.weight"
    r"|logit_scale|_extra_state|accum_\w+)",
    re.DOTALL,
)
_MAX_PREFIXES = 16
# The share of a family's kinds of name that a model must have. A few names in common do not make a family, and even
# half a VAE has more than this.
_MIN_SHARE_OF_NAMES = 0.25


@dataclass
class Component:
    """One model inside a file, under the file's own names less the prefix."""

    family: Family
    prefix: str
    weights: dict[str, Weight] = field(default_factory=dict)

    @property
    def layout(self) -> str:
        """The name of the layout that renames most of its weights, or "native" if none renames any."""
        votes: Counter[str] = Counter()
        for layout in self.family.naming.layouts:
            for name in self.weights:
                if layout.native_name(name):
                    votes[layout.name] += 1
        if not votes:
            return NATIVE.name
        return max(votes, key=lambda layout_name: votes[layout_name])


class _Claim(NamedTuple):
    """A model that was recognised in a file, before the file's weights are shared out."""

    component: Component
    known_names: set[str]
    """The names in the file that its family has a place for."""


def is_stray(name: str) -> bool:
    """True for a buffer that was saved by accident and is no part of any model."""
    return bool(_STRAY.fullmatch(name))


def find_components(
    weights: Mapping[str, Weight], metadata: Mapping[str, str] | None = None
) -> tuple[list[Component], list[str]]:
    """Return the models, and the names that belong to none. Prefixes come from the names, not from a list."""
    weights = {name: weight for name, weight in weights.items() if not is_stray(name)}
    claims = _find_claims(weights, metadata or {})
    components = [claim.component for claim in claims]
    innermost_first = sorted(claims, key=lambda claim: -len(claim.component.prefix))

    outside = []
    for name, weight in weights.items():
        owner = _enclosing_model(name, innermost_first)
        if owner is not None:
            owner.weights[name.removeprefix(owner.prefix)] = weight
            continue
        owner = _model_with_sibling_part(name, components)
        if owner is not None:
            owner.weights[name.removeprefix(_parent_prefix(owner))] = weight
            continue
        outside.append(name)
    return components, outside


def _find_claims(weights: Mapping[str, Weight], metadata: Mapping[str, str]) -> list[_Claim]:
    """Try every family under every prefix at which one of its anchors appears."""
    claims = []
    for family in FAMILIES:
        for prefix in _anchor_prefixes(family, weights):
            known_names = _recognise(family, prefix, weights)
            if known_names is not None:
                component = Component(_declared_family(family, metadata), prefix)
                claims.append(_Claim(component, known_names))
    components = [claim.component for claim in claims]
    return [claim for claim in claims if not _is_in_an_extra_part(claim.component, components)]


def _anchor_prefixes(family: Family, weights: Mapping[str, Weight]) -> list[str]:
    """Return whatever comes before one of the family's anchors, in any of its layouts."""
    anchors: set[str] = set()
    for layout in (NATIVE, *family.naming.layouts):
        anchors.update(layout.names(anchor)[0] for anchor in family.detection.anchors)
    endings = tuple(anchors)

    prefixes = set()
    for name in weights:
        if not name.endswith(endings):  # rules most names out cheaply
            continue
        for anchor in anchors:
            if name == anchor or name.endswith(f".{anchor}"):
                prefixes.add(name.removesuffix(anchor))
    return sorted(prefixes)[:_MAX_PREFIXES]


def _recognise(family: Family, prefix: str, weights: Mapping[str, Weight]) -> set[str] | None:
    """Return the names under a prefix that the family knows, or None if they are not one of its models."""
    native_names = {name: family.native_name(name.removeprefix(prefix)) for name in weights if name.startswith(prefix)}
    known_names = {name for name, native in native_names.items() if template(native) in family.templates}
    known_templates = {template(native_names[name]) for name in known_names}
    if len(known_templates) < _MIN_SHARE_OF_NAMES * len(family.templates):
        return None
    if relative_in(native_names.values()):
        return None
    shapes = {native: weights[name].shape for name, native in native_names.items()}
    if not family.detection.accepts(shapes):
        return None
    return known_names


def _declared_family(family: Family, metadata: Mapping[str, str]) -> Family:
    """Return the family with the same anchors that the header names, or else `family` itself."""
    for other in FAMILIES:
        if other.detection.anchors == family.detection.anchors and other.detection.declared_by(metadata):
            return other
    return family


def _is_in_an_extra_part(inner: Component, components: list[Component]) -> bool:
    """True if `inner` only looks like a model's adapter, since an added connector may be built just like one."""
    prefixes = {component.prefix for component in components}
    for outer in components:
        part = outer.family.companions.part
        if part is None or part.family is not inner.family:
            continue
        if inner.prefix == outer.prefix or not inner.prefix.startswith(outer.prefix):
            continue
        is_extra = outer.family.extra_part(inner.prefix.removeprefix(outer.prefix))
        has_its_own_adapter = outer.prefix + part.prefix in prefixes
        if is_extra and has_its_own_adapter:
            return True
    return False


def _enclosing_model(name: str, innermost_first: list[_Claim]) -> Component | None:
    """Return the innermost model that knows a name, among those whose prefix it has."""
    enclosing = [claim for claim in innermost_first if name.startswith(claim.component.prefix)]
    if not enclosing:
        return None
    for claim in enclosing:
        if name in claim.known_names:
            return claim.component
    # A name that nobody knows goes to the model around it, whose check will refuse it.
    return enclosing[0].component


def _model_with_sibling_part(name: str, components: list[Component]) -> Component | None:
    """Return the model that a name belongs to although it lies next to that model's prefix, not under it.

    Qwen3-VL has model.visual next to model.language_model, or visual next to model.
    """
    for component in components:
        parent = _parent_prefix(component)
        if any(name.startswith(f"{parent}{part}.") for part in component.family.config.implied):
            return component
    return None


def _parent_prefix(component: Component) -> str:
    """Return its prefix less the last part: "model." for "model.language_model."."""
    parent, dot, _ = component.prefix.rstrip(".").rpartition(".")
    return parent + dot


def check(
    source: str, family: Family, weights: Mapping[str, Weight], report: Report
) -> tuple[dict[str, Weight], Sizes]:
    """Return the model's weights in their natural order, then its extra parts', and its sizes.

    Anything amiss is an error.
    """
    weights = _without_unused(family, weights, report)
    extra_parts = {name: weight for name, weight in weights.items() if family.extra_part(name)}
    weights = {name: weight for name, weight in weights.items() if name not in extra_parts}
    refuse_unreadable(weights)
    weights = {name: _unfolded(name, weights) for name in weights}

    sizes = family.measure(ShapeProbe(source, weights))
    expected = family.shapes(sizes)
    optional = _optional_tensors(family, weights)
    _refuse_missing(source, family, weights, expected)
    unexpected = [name for name in weights if name not in expected and name not in optional]
    _refuse_unexpected(source, family, unexpected, sizes)

    model = {name: _with_leading_axis(weights[name], shape) for name, shape in expected.items()}
    _refuse_wrong_shapes(source, family, model, expected)
    _refuse_unscaled_integers(source, model)
    _refuse_uneven_heads(source, sizes)
    _warn_of_unpublished_depth(source, family, sizes, report)
    return model | optional | extra_parts, sizes


def _without_unused(family: Family, weights: Mapping[str, Weight], report: Report) -> dict[str, Weight]:
    unused = family.naming.unused
    dropped_modules = {name.partition(".")[0] for name in weights if name.startswith(unused)}
    if dropped_modules:
        report.note(f"Left out {first_few(sorted(dropped_modules))}, which a text encoder does not use.")
    return {name: weight for name, weight in weights.items() if not name.startswith(unused)}


def _optional_tensors(family: Family, weights: Mapping[str, Weight]) -> dict[str, Weight]:
    """Return the tensors that the model may have, in any shape, besides its weights."""
    extras = {name: weights[name] for name in family.naming.extras if name in weights}
    attention_configs = {name: weight for name, weight in weights.items() if is_attention_config(name)}
    return extras | attention_configs


def _refuse_missing(source: str, family: Family, weights: Mapping[str, Weight], expected: Shapes) -> None:
    missing = [name for name in expected if name not in weights]
    if missing:
        raise WeightloomError(
            f"{source} is missing {counted(len(missing), 'weight')} of {family.label}: {first_few(missing)}. "
            "It was saved without them, or is a variant. Export it again, or download the complete model."
        )


def _refuse_unexpected(source: str, family: Family, names: list[str], sizes: Sizes) -> None:
    """Refuse any of these names, except what a decoder-only VAE has kept of its encoder."""
    is_decoder_only = sizes.get("encoder") == 0
    if is_decoder_only:
        names = [name for name in names if not name.startswith(family.naming.encoder_only)]
    if names:
        raise OtherKindError(
            f"{source} has {counted(len(names), 'unknown weight')} that {family.label} has no place for: "
            f"{first_few(names)}. It is a variant that Weightloom cannot load."
        )


def _unfolded(name: str, weights: Mapping[str, Weight]) -> Weight:
    """Put back the first axis of a 3-D convolution, which its bias shows.

    ggml has only four axes, so stable-diffusion.cpp joins the outputs and the inputs into one.
    """
    weight = weights[name]
    bias = weights.get(name.removesuffix("weight") + "bias")
    if len(weight.shape) != 4 or bias is None or not 0 < bias.numel < weight.rows or weight.rows % bias.numel:
        return weight
    return reshaped(weight, (bias.numel, weight.rows // bias.numel, *weight.shape[1:]))


def _with_leading_axis(weight: Weight, expected: Shape) -> Weight:
    """Put back a first axis of length 1, which GGUF's tools drop, as from Z-Image's pad tokens."""
    if expected == (1, *weight.shape):
        return reshaped(weight, expected)
    return weight


def _refuse_wrong_shapes(source: str, family: Family, weights: Mapping[str, Weight], expected: Shapes) -> None:
    problems = []
    for name, shape in expected.items():
        if weights[name].shape != shape:
            problems.append(f"{name} is {list(weights[name].shape)}, not {list(shape)}")
    if problems:
        raise not_as_published(f"{source} has the wrong shape for {family.label}: {first_few(problems, limit=2)}")


def _refuse_unscaled_integers(source: str, weights: Mapping[str, Weight]) -> None:
    unscaled = [name for name, weight in weights.items() if not weight.is_float]
    if unscaled:
        raise WeightloomError(
            f"{source} stores {first_few(unscaled)} as integers with no scale that Weightloom knows. "
            "Use the loader that it was made for, or the bf16 model here."
        )


def _refuse_uneven_heads(source: str, sizes: Sizes) -> None:
    """Refuse a head size that does not divide the width, unless the number of heads was measured by itself."""
    if "heads" in sizes or "head" not in sizes:
        return
    if sizes["width"] % sizes["head"]:
        raise not_as_published(
            f"{source} has the wrong shape in its attention norms: heads of {sizes['head']} "
            f"do not divide a width of {sizes['width']}"
        )


def _warn_of_unpublished_depth(source: str, family: Family, sizes: Sizes, report: Report) -> None:
    depths = []
    for published in family.published:
        if "depth" in published and published["width"] == sizes["width"]:
            depths.append(published["depth"])
    if depths and sizes["depth"] not in depths:
        report.warn(
            f"{source} has {counted(sizes['depth'], 'block')}, but published {family.label} models of this width have "
            f"{' or '.join(map(str, depths))}. That is fine for a pruned or extended model; otherwise it is cut short."
        )
