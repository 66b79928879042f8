"""The checksum that notices another node's edit."""

import pytest
import torch

from weightloom.loaders.core.checksum import checksum


def edits_of(weight):
    last = weight.shape[1] - 1
    for row, column in ((0, 0), (17, 3), (-1, -1)):
        for factor in (2, -1):
            edited = weight.clone()
            edited[row, column] *= factor
            yield edited
    for one, other in ((0, 1), (0, 4), (3, 7), (1, last), (0, 509), (0, 2036)):
        for axis in (0, 1):
            if other < weight.shape[axis]:
                order = torch.arange(weight.shape[axis])
                order[one], order[other] = other, one
                yield weight.index_select(axis, order)
    yield from (-weight, weight.flip(0), weight.T)
    for part in ((5, slice(None)), (slice(None), 3), (slice(0, 2), slice(3, None, 4))):
        edited = weight.clone()
        edited[part] *= -1
        yield edited


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int8])
@pytest.mark.parametrize("shape", [(20, 8), (600, 2048), (1024, 4072)])
def test_it_sees_changed_values_and_signs_and_swapped_rows_and_columns(shape, dtype):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randint(1, 60, shape, generator=generator).to(dtype)
    sums = [checksum(one) for one in (weight, *edits_of(weight))]
    assert len(set(sums)) == len(sums)


def test_it_goes_by_the_bytes_wherever_they_lie():
    weight = torch.randn(300, 1000).bfloat16()
    misaligned = torch.cat([weight.flatten()[:1], weight.flatten()])[1:]
    assert checksum(weight) == checksum(misaligned) == checksum(weight.T.contiguous().T)
    assert checksum(torch.tensor(1.0)) == checksum(torch.ones(1)) != checksum(torch.ones(0))
