"""A linear layer that stores its weight in FP8 or int8 and computes in its input's type."""

from __future__ import annotations

import torch


class QuantisedLinear(torch.nn.Linear):
    """Stands in for a linear layer, and dequantises its weight at each call.

    The weight and scale are an ordinary parameter and buffer, so offloading moves them like any other.
    """

    weight_scale: torch.Tensor

    def __init__(self, like: torch.nn.Linear) -> None:
        """Take the sizes, bias and mode of `like`. The caller sets the weight and its scale."""
        super().__init__(like.in_features, like.out_features, bias=False, device="meta")
        self.bias = like.bias
        self.register_buffer("weight_scale", None)
        self.train(like.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        weight = (self.weight.float() * self.weight_scale.to(self.weight.device)).to(input.dtype)
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return torch.nn.functional.linear(input, weight, bias)
