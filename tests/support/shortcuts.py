"""Quicker ways to the same results, in torch. They take minutes off the tests on an ordinary CPU."""

import torch

_16_BITS = (torch.bfloat16, torch.float16)


def _is_plain(tensor, dtype):
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == dtype


def _widened(value):
    return value.float() if isinstance(value, torch.Tensor) else value


def _summed_in_float32(operation):
    """A GPU sums 16-bit products in float32 and rounds once. So does this, and most CPUs' own way is far slower."""

    def run(*arguments, **options):
        tensors = [value for value in (*arguments, *options.values()) if isinstance(value, torch.Tensor)]
        dtype = tensors[0].dtype
        if dtype not in _16_BITS or not all(_is_plain(tensor, dtype) for tensor in tensors):
            return operation(*arguments, **options)  # which refuses mixed types, as a GPU does
        wide_options = {name: _widened(value) for name, value in options.items()}
        return operation(*map(_widened, arguments), **wide_options).to(dtype)

    return run


def _int8_product(a, b, multiply=torch._int_mm):
    """float64 holds every sum exactly."""
    if not (a.is_cpu and b.is_cpu and a.dtype == b.dtype == torch.int8):
        return multiply(a, b)
    return (a.double() @ b.double()).int()


def install(*, gpu=True):
    """Only a process with a stand-in for the `gpu` computes in 16 bits."""
    from support import quick_python  # noqa: F401

    torch._int_mm = _int8_product
    if gpu:
        sum_in_float32()


def sum_in_float32():
    for owner, names in ((torch.nn.functional, ("linear", "conv2d", "conv3d")), (torch, ("mm", "bmm", "baddbmm"))):
        for name in names:
            setattr(owner, name, _summed_in_float32(getattr(owner, name)))
