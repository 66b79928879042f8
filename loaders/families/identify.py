"""Find the models among a file's names, and check one of them tensor by tensor."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..core import dtypes
from ..core.errors import WeightloomError
from ..core.report import Report
from ..core.weights import Weight, reshaped
from ..core.wording import counted, first_few
from ..quant.unreadable import refuse_unreadable
from . import FAMILIES
from .attention_config import is_attention_config
from .base import Family, Sizes, template
from .layout import NATIVE, NOT_AS_PUBLISHED
from .relatives import relative_in
from .shapes import ShapeProbe

# Buffers that tools save by accident. Z-Image's norm_final is junk that may hold NaN.
_STRAY = re.compile(
    r"(?:.*\.)?(?:model_sampling\.\w+|pos_embedder\.(?:seq|dim_\w+_range)|inv_freq|norm_final\.weight"
    r"|logit_scale|_extra_state|accum_\w+)",
    re.DOTALL,
)
_MAX_PREFIXES = 16


@dataclass
class Component:
    """One model inside a file, under the file's own names less the prefix."""

    family: Family
    prefix: str
    weights: dict[str, Weight] = field(default_factory=dict)

    @property
    def layout(self) -> str:
        votes = Counter(
            layout.name for layout in self.family.naming.layouts for name in self.weights if layout.native_name(name)
        )
        return next((name for name, _ in votes.most_common(1)), NATIVE.name)


def is_stray(name: str) -> bool:
    return bool(_STRAY.fullmatch(name))


def _prefixes(family: Family, weights: Mapping[str, Weight]) -> list[str]:
    anchors = tuple(
        {layout.names(anchor)[0] for layout in (NATIVE, *family.naming.layouts) for anchor in family.detection.anchors}
    )
    prefixes = {
        name.removesuffix(anchor)
        for name in weights
        if name.endswith(anchors)
        for anchor in anchors
        if f".{name}".endswith(f".{anchor}")
    }
    return sorted(prefixes)[:_MAX_PREFIXES]


def find_components(
    weights: Mapping[str, Weight], metadata: Mapping[str, str] | None = None
) -> tuple[list[Component], list[str]]:
    """The models, and the names that belong to none. Prefixes come from the names, not from a list."""
    weights = {name: weight for name, weight in weights.items() if not is_stray(name)}
    claims: list[tuple[Component, set[str]]] = []
    for family in FAMILIES:
        for prefix in _prefixes(family, weights):
            natives = {name: family.native_name(name[len(prefix) :]) for name in weights if name.startswith(prefix)}
            known = {name for name, native in natives.items() if template(native) in family.templates}
            # A few names in common do not make a family; even half a VAE has more than this.
            enough = len({template(natives[name]) for name in known}) >= len(family.templates) / 4
            if (
                enough
                and not relative_in(natives.values())
                and family.detection.accepts({native: weights[name].shape for name, native in natives.items()})
            ):
                twins = (other for other in FAMILIES if other.detection.anchors == family.detection.anchors)
                declared = next((other for other in twins if other.detection.declared_by(metadata or {})), family)
                claims.append((Component(declared, prefix), known))
    claims = [claim for claim in claims if not _is_in_an_extra_part(claim[0], [other for other, _ in claims])]
    outside = []
    innermost_first = sorted(claims, key=lambda claim: -len(claim[0].prefix))
    for name, weight in weights.items():
        around = [claim for claim in innermost_first if name.startswith(claim[0].prefix)]
        # A name that nobody knows goes to the model around it, whose check will refuse it.
        owner = next((component for component, known in around if name in known), around[0][0] if around else None)
        if owner:
            owner.weights[name[len(owner.prefix) :]] = weight
        elif sibling := _beside_a_model(name, [component for component, _ in claims]):
            sibling[0].weights[sibling[1]] = weight
        else:
            outside.append(name)
    return [component for component, _ in claims], outside


def _is_in_an_extra_part(inner: Component, others: list[Component]) -> bool:
    """An added connector may be built just like the model's own adapter."""
    return any(
        outer.family.companions.part
        and outer.family.companions.part.family is inner.family
        and inner.prefix.startswith(outer.prefix)
        and inner.prefix != outer.prefix
        and outer.family.extra_part(inner.prefix.removeprefix(outer.prefix))
        and any(other.prefix == outer.prefix + outer.family.companions.part.prefix for other in others)
        for outer in others
    )


def _beside_a_model(name: str, components: list[Component]) -> tuple[Component, str] | None:
    """Qwen3-VL has model.visual beside model.language_model, or visual beside model."""
    for component in components:
        parent = component.prefix[: component.prefix.rstrip(".").rfind(".") + 1]
        if name.startswith(tuple(f"{parent}{part}." for part in component.family.config.implied)):
            return component, name.removeprefix(parent)
    return None


def check(
    source: str, family: Family, weights: Mapping[str, Weight], report: Report
) -> tuple[dict[str, Weight], Sizes]:
    """The model's weights in their natural order, then its extra parts', and its sizes. Anything amiss is an error."""
    dropped = [name for name in weights if name.startswith(family.naming.unused)]
    if dropped:
        tops = sorted({name.partition(".")[0] for name in dropped})
        report.note(f"Left out {first_few(tops)}, which a text encoder does not use.")
    weights = {name: weight for name, weight in weights.items() if not name.startswith(family.naming.unused)}
    parts = {name: weight for name, weight in weights.items() if family.extra_part(name)}
    weights = {name: weight for name, weight in weights.items() if name not in parts}
    refuse_unreadable(weights)
    sizes = family.measure(ShapeProbe(source, weights))
    expected = family.shapes(sizes)
    tolerated = family.naming.encoder_only if sizes.get("encoder") == 0 else ()
    extras = {name: weights[name] for name in family.naming.extras if name in weights}
    extras |= {name: weight for name, weight in weights.items() if is_attention_config(name)}

    if missing := [name for name in expected if name not in weights]:
        raise WeightloomError(
            f"{source} is missing {counted(len(missing), 'weight')} of {family.label}: {first_few(missing)}. "
            "It was saved without them, or is a variant. Export it again, or download the complete model."
        )
    if unknown := [name for name in weights if not (name in expected or name in extras or name.startswith(tolerated))]:
        raise WeightloomError(
            f"{source} has {counted(len(unknown), 'unknown weight')} that {family.label} has no place for: "
            f"{first_few(unknown)}. It is a variant that Weightloom cannot load; use the loader made for it."
        )
    # GGUF's tools drop an axis of length 1, as from Z-Image's pad tokens.
    weights |= {
        name: reshaped(weights[name], shape) for name, shape in expected.items() if shape == (1, *weights[name].shape)
    }
    if misshapen := [name for name, shape in expected.items() if weights[name].shape != shape]:
        found = first_few((f"{n} is {list(weights[n].shape)}, not {list(expected[n])}" for n in misshapen), limit=2)
        raise WeightloomError(f"{source} has the wrong shape for {family.label}: {found}. {NOT_AS_PUBLISHED}")
    if unscaled := [name for name in expected if not weights[name].quant and weights[name].dtype not in dtypes.FLOATS]:
        raise WeightloomError(
            f"{source} stores {first_few(unscaled)} as integers with no scale that Weightloom knows. "
            "Use the loader that it was made for, or the bf16 model here."
        )
    if "heads" not in sizes and "head" in sizes and sizes["width"] % sizes["head"]:
        raise WeightloomError(
            f"{source} has the wrong shape in its attention norms: heads of {sizes['head']} "
            f"do not divide a width of {sizes['width']}. {NOT_AS_PUBLISHED}"
        )
    depths = [known["depth"] for known in family.published if "depth" in known and known["width"] == sizes["width"]]
    if depths and sizes["depth"] not in depths:
        report.warn(
            f"{source} has {counted(sizes['depth'], 'block')}, but published {family.label} models of this width have "
            f"{' or '.join(map(str, depths))}. That is fine for a pruned or extended model; otherwise it is cut short."
        )
    return {name: weights[name] for name in expected} | extras | parts, sizes
