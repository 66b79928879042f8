"""The formula of each adapter type. rotation.py has OFT's and BOFT's, and dora.py has DoRA's.

In the formulas, W is the weight as a matrix with one row for each output, and `gain` is what the change is multiplied
by. Every other name is the role of one of the adapter's tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import torch

from .kinds import Roles

Matrices = Mapping[str, torch.Tensor]
"""An adapter's factors by role, each flattened to a float32 matrix."""
Add = Callable[[torch.Tensor, int, float], None]
"""add(rows, start, gain) makes the change, in place, to the rows of W that begin at `start`."""


def _lora_adder(factors: Matrices) -> Add:
    """LoRA: W += gain * up @ down.

    Hu et al. 2021, arXiv:2106.09685.
    """

    def add(rows: torch.Tensor, start: int, gain: float) -> None:
        up = factors["up"][start : start + len(rows)]
        rows.addmm_(up, factors["down"], alpha=gain)

    return add


def _loha_adder(factors: Matrices) -> Add:
    """LoHa: W += gain * (w1_a @ w1_b) * (w2_a @ w2_b), the two products multiplied element by element.

    Yeh et al. 2023, arXiv:2309.14859.
    """

    def add(rows: torch.Tensor, start: int, gain: float) -> None:
        stop = start + len(rows)
        first = factors["hada_w1_a"][start:stop] @ factors["hada_w1_b"]
        second = factors["hada_w2_a"][start:stop] @ factors["hada_w2_b"]
        rows.addcmul_(first, second, value=gain)

    return add


def _loha_as_pair(factors: Matrices) -> tuple[torch.Tensor, torch.Tensor]:
    """Up has each column of w1_a times each column of w2_a, and down the same for the rows of w1_b and w2_b."""
    up = factors["hada_w1_a"][:, :, None] * factors["hada_w2_a"][:, None]
    down = factors["hada_w1_b"][:, None] * factors["hada_w2_b"][None]
    return up.flatten(1), down.flatten(0, 1)


def _lokr_adder(factors: Matrices) -> Add:
    """LoKr: W += gain * kron(w1, w2), where each of w1 and w2 is stored whole or as a product, such as w1_a @ w1_b.

    Yeh et al. 2023, arXiv:2309.14859.
    """
    w1 = _whole_or_product(factors, "lokr_w1")
    w2 = _whole_or_product(factors, "lokr_w2")

    def add(rows: torch.Tensor, start: int, gain: float) -> None:
        # Each row of a Kronecker product is the outer product of one row of w1 and one row of w2.
        index = torch.arange(start, start + len(rows), device=rows.device)
        w1_rows = w1[index // len(w2)]
        w2_rows = w2[index % len(w2)]
        blocks = rows.view(len(rows), w1_rows.shape[1], -1)
        blocks.addcmul_(w1_rows[:, :, None], w2_rows[:, None, :], value=gain)

    return add


def _whole_or_product(factors: Matrices, role: str) -> torch.Tensor:
    if role in factors:
        return factors[role]
    return factors[f"{role}_a"] @ factors[f"{role}_b"]


def _lokr_as_pair(factors: Matrices) -> tuple[torch.Tensor, torch.Tensor]:
    """Uses kron(A @ B, C @ D) = kron(A, C) @ kron(B, D). A w1 that is stored whole is the identity times itself."""
    if "lokr_w1" in factors:
        w1_b = factors["lokr_w1"]
        w1_a = torch.eye(len(w1_b))
    else:
        w1_a = factors["lokr_w1_a"]
        w1_b = factors["lokr_w1_b"]
    up = torch.kron(w1_a, factors["lokr_w2_a"])
    down = torch.kron(w1_b, factors["lokr_w2_b"])
    return up, down


def _glora_adder(factors: Matrices) -> Add:
    """GLoRA, in the form that LyCORIS trains: W += gain * (W @ a1 @ a2 + b1 @ b2).

    Chavan et al. 2023, arXiv:2306.07967.
    """

    def add(rows: torch.Tensor, start: int, gain: float) -> None:
        # a1 @ a2 mixes the input channels, at each position of a convolution's kernel.
        inputs_last = rows.view(len(rows), len(factors["a1"]), -1).transpose(1, 2)
        mixed = (inputs_last @ factors["a1"] @ factors["a2"]).transpose(1, 2).reshape(rows.shape)
        rows.add_(mixed, alpha=gain)
        rows.addmm_(factors["b1"][start : start + len(rows)], factors["b2"], alpha=gain)

    return add


def _set_weight_adder(factors: Matrices) -> Add:
    """A replacement: W = set_weight, whatever the gain."""

    def add(rows: torch.Tensor, start: int, gain: float) -> None:
        rows.copy_(factors["set_weight"][start : start + len(rows)])

    return add


def _diff_adder(factors: Matrices) -> Add:
    """A full difference: W += gain * diff."""

    def add(rows: torch.Tensor, start: int, gain: float) -> None:
        rows.add_(factors["diff"][start : start + len(rows)], alpha=gain)

    return add


ADDERS: dict[str, Callable[[Matrices], Add]] = {
    "LoRA": _lora_adder,
    "LoHa": _loha_adder,
    "LoKr": _lokr_adder,
    "GLoRA": _glora_adder,
    "set_weight": _set_weight_adder,
    "diff": _diff_adder,
}
"""For each of KINDS but the rotations, what makes an `Add` from its factors."""


def rank_as_pair(kind: str, tensors: Roles) -> int | None:
    """The rank of the factors that `as_pair` would give, from shapes alone.

    None for a type that has no such factors, or only ones as large as the matrix.
    """
    if kind == "LoRA":
        return tensors["down"].rows
    if kind == "LoHa":
        return tensors["hada_w1_b"].rows * tensors["hada_w2_b"].rows
    if kind == "LoKr" and "lokr_w2_b" in tensors:
        w1_role = "lokr_w1" if "lokr_w1" in tensors else "lokr_w1_b"
        return tensors[w1_role].rows * tensors["lokr_w2_b"].rows
    return None


def as_pair(kind: str, factors: Matrices) -> tuple[torch.Tensor, torch.Tensor]:
    """The up and down of a plain LoRA that makes the same change. Only for an adapter that has a `rank_as_pair`."""
    if kind == "LoHa":
        return _loha_as_pair(factors)
    if kind == "LoKr":
        return _lokr_as_pair(factors)
    return factors["up"], factors["down"]
