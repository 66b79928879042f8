"""The merge nodes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io

from ..loaders.core.report import Report
from ..loaders.files.stored import SourceChangedError
from ..loaders.host.merging import merge_models
from ..loaders.merge.methods import BY_RATIO, METHODS, OF_MANY, read_shares
from ..loaders.recipe.tree import DEFAULT_DENSITY, MAX_MODELS, Merged
from .common import Node


class _Merge(Node):
    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        """A value that changes once a job has met a changed source, which a stock loader would not notice."""
        return str(SourceChangedError.count)


def _is_used(inputs: dict[str, Any], name: str, is_wanted: bool, report: Report) -> bool:
    """Whether an optional model is connected and wanted. It may stay connected while methods are tried."""
    if inputs.get(name) is None:
        return False
    if not is_wanted:
        report.warn(f"{inputs['method']} does not use {name}, so that was left out.")
    return is_wanted


class WeightloomMerge(_Merge):
    ID = "WeightloomMerge"
    TITLE = "Merge Models"
    ABOUT = "Mix two models of the same kind, such as two fine-tunes of Anima."
    ALIASES = ("merge", "model merge", "blend", "add difference", "block merge", "mix")
    OUTPUTS = (io.Model,)

    @classmethod
    def inputs(cls) -> list[Any]:
        return [
            io.Model.Input("model_a", tooltip="The starting point."),
            io.Model.Input("model_b", tooltip="The model to move towards."),
            io.Combo.Input(
                "method",
                options=list(BY_RATIO),
                tooltip="blend mixes a and b. add_difference adds to a what b has learnt since c.",
            ),
            io.Float.Input(
                "ratio",
                default=0.5,
                min=-10.0,
                max=10.0,
                step=0.01,
                tooltip="How much of model_b. 0 gives model_a unchanged.",
            ),
            io.Model.Input("model_c", optional=True, tooltip="For add_difference: the model that b was trained from."),
            io.String.Input(
                "block_ratios",
                default="",
                optional=True,
                tooltip="Other ratios for some parts of the model, such as 0-9=0.2, llm_adapter=0, embedders=0.",
            ),
        ]

    @classmethod
    def validate_inputs(cls, block_ratios: object = None) -> bool | str:
        return cls.check(block_ratios=block_ratios)

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        models = [inputs["model_a"], inputs["model_b"]]
        if _is_used(inputs, "model_c", METHODS[inputs["method"]].most > 2, report):
            models.append(inputs["model_c"])
        step = Merged(inputs["method"], inputs=(), ratio=inputs["ratio"], block_ratios=inputs.get("block_ratios", ""))
        return [merge_models(step, models, None, report)]


class WeightloomMergeMany(_Merge):
    ID = "WeightloomMergeMany"
    TITLE = "Merge Many"
    ABOUT = "Merge any number of fine-tunes of one model: by average, SLERP, TIES or DARE."
    ALIASES = ("merge many", "model soup", "average models", "slerp", "ties", "dare")
    OUTPUTS = (io.Model,)

    @classmethod
    def inputs(cls) -> list[Any]:
        models = io.Autogrow.TemplatePrefix(io.Model.Input("model"), prefix="model", min=1, max=MAX_MODELS)
        methods = "Start with average. slerp takes two models. ties and dare merge what each changed from base_model."
        return [
            io.Autogrow.Input(
                "models", template=models, tooltip="The fine-tunes. Connecting one adds a socket for the next."
            ),
            io.Combo.Input("method", options=list(OF_MANY), tooltip=methods),
            io.String.Input(
                "weights", default="", tooltip="How much each model counts, in order, such as 1, 1, 2. Empty is equal."
            ),
            io.Model.Input(
                "base_model", optional=True, tooltip="For ties and dare: the model that the others were trained from."
            ),
            io.Float.Input(
                "density",
                default=DEFAULT_DENSITY,
                min=0.01,
                max=1.0,
                step=0.01,
                optional=True,
                tooltip="For ties and dare: how much of each model's changes to keep.",
            ),
            io.Int.Input(
                "seed",
                default=0,
                min=0,
                max=2**53,
                optional=True,
                control_after_generate=False,
                tooltip="For dare: the same seed gives the same merge.",
            ),
            io.String.Input(
                "block_ratios",
                default="",
                optional=True,
                tooltip="Weakens the merge in some blocks, such as 0-9=0.5. At 0 they are the base's, or the first's.",
            ),
        ]

    @classmethod
    def validate_inputs(cls, weights: object = None, block_ratios: object = None, models: object = None) -> bool | str:
        """Check the text inputs. `models` is unused, but ComfyUI always passes a growing input."""
        return cls.check(weights=weights, block_ratios=block_ratios)

    @classmethod
    def run(cls, report: Report, **inputs: Any) -> Sequence[Any]:
        by_socket = inputs["models"]
        sockets = sorted(by_socket, key=lambda socket: (len(socket), socket))  # model2 before model10
        models = [by_socket[socket] for socket in sockets if by_socket[socket] is not None]
        step = Merged(
            inputs["method"],
            inputs=(),
            ratio=1.0,
            block_ratios=inputs.get("block_ratios", ""),
            shares=read_shares(inputs["weights"]),
            density=inputs.get("density", DEFAULT_DENSITY),
            seed=inputs.get("seed", 0),
        )
        has_base = _is_used(inputs, "base_model", METHODS[inputs["method"]].against_base, report)
        return [merge_models(step, models, inputs["base_model"] if has_base else None, report)]
