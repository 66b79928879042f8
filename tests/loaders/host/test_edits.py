"""Finding the rows of a live weight that another node has changed."""

import pytest
import torch

from weightloom.loaders.core.weights import InMemory
from weightloom.loaders.host.loading.edits import unless_edited


@pytest.mark.parametrize("shape", [(6, 4), (6, 1), (6, 0)])
def test_a_source_that_is_transposed_or_empty_is_compared_too(shape):
    source = torch.randn(shape[::-1], generator=torch.Generator().manual_seed(0)).T
    live, edits = source.contiguous().clone(), []
    live[2] += 1
    compared = unless_edited(InMemory(source), InMemory(live), "F32", lambda: edits.append(True))
    assert torch.equal(compared.raw(0, 6), live)
    assert bool(edits) == bool(live.numel())
