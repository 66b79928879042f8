"""A runtime LoRA on one layer, whose own forward may be anything. The judge is plain arithmetic."""

from contextlib import ExitStack

import pytest
import torch

from weightloom.loaders.host.lora import runtime_lora

DOWN, UP = torch.arange(4.0)[None], torch.ones(4, 1)


@pytest.fixture
def bind():
    def bound(forward, *, is_on=True):
        layer = torch.nn.Module()
        layer.forward, layer.weight_function = forward, []
        group = runtime_lora._Group(runtime_lora.Switch(is_on), [runtime_lora._Product(0, 4, DOWN, UP)])
        runtime_lora.RuntimeLora(layer, runtime_lora.LayerLoras([group]), until)
        return layer

    with ExitStack() as until:
        yield bound


def test_a_trainer_gets_its_gradient_through_an_output_that_autograd_keeps(bind):
    x, same = (torch.linspace(-1, 1, 8).view(2, 4).requires_grad_() for _ in range(2))
    bind(torch.tanh)(x).sum().backward()
    (same.tanh() + same @ DOWN.T @ UP.T).sum().backward()
    assert torch.allclose(x.grad, same.grad)


def test_the_output_may_be_a_view_in_any_order(bind):
    x = torch.rand(2, 3, 4)
    layer = bind(lambda x: x.transpose(0, 1).clone(memory_format=torch.contiguous_format).transpose(0, 1))
    assert torch.allclose(layer(x), x + x @ DOWN.T @ UP.T)


def test_a_fused_kernel_finds_the_lora_among_the_weight_functions_after_a_call_and_an_idle_one_costs_nothing(bind):
    weight = torch.zeros(4, 4, dtype=torch.bfloat16)
    acting, idle = bind(torch.clone), bind(torch.clone, is_on=False)
    acting(torch.ones(1, 4))
    assert torch.equal(acting.weight_function[0](weight).float(), UP @ DOWN)
    assert idle.weight_function[0](weight) is weight
