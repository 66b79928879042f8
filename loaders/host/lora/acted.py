"""In which steps each LoRA with a range has acted, kept for the latest jobs."""

from __future__ import annotations

import logging
from typing import Any

from ...core.wording import one_line
from ...recipe.steps import StepRange, steps_text
from ..catalog.lora_stack import range_setting
from ..graph import running_graph, running_step

_JOBS_REMEMBERED = 100
_by_job: dict[str, list[dict[str, Any]]] = {}


def note_steps(name: str, steps: StepRange, acted_in: list[int], count: int, why_never: str) -> None:
    """Record what one sampler did with one LoRA. `acted_in` counts from 0."""
    warning = f"{name} did nothing: it acts {steps}, and {why_never}" if why_never else ""
    if warning:
        logging.getLogger("weightloom").warning(one_line(warning))
    sampler = running_step()
    if sampler is None:
        return
    record = {
        "node": running_graph().get_real_node_id(sampler.node_id),
        "name": str(name),
        **steps.as_fields(),
        "setting": range_setting(name, steps),
        "steps": [step + 1 for step in acted_in],
        "of": count,
        "text": f"{steps_text(acted_in) if acted_in else 'no step'} of {count}",
        "warning": warning,
    }
    _by_job.setdefault(sampler.prompt_id, []).append(record)
    if len(_by_job) > _JOBS_REMEMBERED:
        del _by_job[next(iter(_by_job))]


def steps_in_job(prompt_id: str) -> list[dict[str, Any]]:
    """One record for each LoRA with a range, for each time that a sampler of this job has run."""
    return list(_by_job.get(prompt_id, ()))
