"""Run every row in every state, and compare each result with the plain patcher's."""

import hashlib
import traceback
from dataclasses import dataclass
from unittest.mock import patch

import torch
from safetensors.torch import load

from support.gpu_graphs import CAST, GROUPS
from support.gpu_states import PLAIN, STATES, computing_in, dynamic_vram, held

# How far two runs of the same sums may differ, as a share of the result's size.
_ROUNDING = {"float32": 1e-4, "fp16": 3e-3, "bf16": 1.5e-2}


@dataclass
class Cell:
    row: str
    state: str
    error: float = 0.0
    """The distance from the plain patcher's result."""
    problem: str = ""
    is_stock: bool = False


@dataclass
class _Result:
    output: torch.Tensor
    saved: str | None


def _distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def digest_and_delete(path):
    """Return a digest of a saved file's tensors."""
    digest = hashlib.sha256()
    for name, tensor in sorted(load(path.read_bytes()).items()):
        digest.update(name.encode() + tensor.flatten().view(torch.uint8).numpy().tobytes())
    path.unlink()
    return digest.hexdigest()


def _as_text(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}: {str(error)[:300]}"


def _attempt(row):
    try:
        return _Result(row.run(), digest_and_delete(row.save()) if row.save else None)
    except Exception as error:
        return _as_text(error)


def _judge(row, state, results, rounding):
    """The error and the problem. `results` is by row and state, and has a string where a run failed."""
    found, plain = results[row.name, state], results[row.name, PLAIN]
    names = filter(None, (row.name, row.control, row.base, row.equals))
    needed = [results[name, one] for name in names for one in (state, PLAIN)]
    if failure := next((result for result in needed if isinstance(result, str)), None):
        return 0.0, failure if failure is found else "it has nothing to be compared with"
    error = _distance(found.output, plain.output)
    if not found.output.isfinite().all():
        return error, "NaN or infinity"
    if row.control is None:
        return error, ""
    drift = _distance(results[row.control, state].output, results[row.control, PLAIN].output) if row.control else 0
    allowed = rounding + row.tolerance + 2 * drift
    if error > allowed:
        return error, f"differs from the plain patcher by {error:.2%}, and its control by {drift:.2%}"
    if row.equals and (apart := _distance(found.output, results[row.equals, state].output)) > allowed:
        return error, f"is {apart:.2%} from {row.equals!r}"
    if row.base and (effect := _distance(found.output, results[row.base, state].output)) < max(2 * error, 0.02):
        return error, f"is only {effect:.2%} from {row.base!r}, so its change is missing"
    return error, "" if found.saved == plain.saved else "saves another file than under the plain patcher"


def run_group(host, rows_of, family, precision, compute, *, dynamic=True):
    """Return a cell for each of a group's rows in each state."""
    cells, results = [], {}
    for is_dynamic in (False, True) if dynamic else (False,):
        cast = patch("comfy.cli_args.args.fp8_e4m3fn_unet", precision == CAST)
        with computing_in(compute), dynamic_vram(is_dynamic), cast:
            try:
                rows = list(rows_of(host, family, precision))
            except Exception as error:
                return [*cells, Cell("building the graphs", STATES[is_dynamic][0], problem=_as_text(error))]
            for state in STATES[is_dynamic]:
                with held(state):  # the rows follow each other on one base, as a user's runs do
                    results |= {(row.name, state): _attempt(row) for row in rows}
                for row in rows:
                    error, problem = _judge(row, state, results, _ROUNDING[compute])
                    cells.append(Cell(row.name, state, error, problem, row.name.startswith("stock")))
    return cells


def run_table(host, compute, *, dynamic=True):
    """Yields each group's name and its cells."""
    for rows_of, family, precision in GROUPS:
        cells = run_group(host, rows_of, family, precision, compute, dynamic=dynamic)
        yield f"{family}, {precision}, {compute}", cells
