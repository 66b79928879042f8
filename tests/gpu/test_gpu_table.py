"""Every graph in support/gpu_graphs.py gives the plain patcher's result, however ComfyUI holds the model."""

import pytest
import torch
from support.gpu_graphs import GROUPS, encoder_rows
from support.gpu_states import COMPUTE_TYPES, STATES
from support.own_process import own_process


@pytest.fixture(scope="module")
def under_the_rig():
    with own_process("support.gpu_table_cases") as call:
        yield call


def groups_in_each_type():
    for compute in COMPUTE_TYPES:
        for group, (rows_of, family, precision) in enumerate(GROUPS):
            if (rows_of, compute) != (encoder_rows, "fp16"):  # the host runs a text encoder just as it does under bf16
                yield pytest.param(group, compute, id=f"{compute}-{family}, {precision}")


@pytest.mark.parametrize(("group", "compute"), list(groups_in_each_type()))
def test_a_group_gives_the_plain_patchers_results_in_every_state(group, compute, under_the_rig):
    cells = under_the_rig("cells", group, compute)
    assert [f"{cell.row}, {cell.state}: {cell.problem}" for cell in cells if cell.problem] == []
    assert {cell.state for cell in cells} == {*STATES[False], *STATES[True]}


@pytest.mark.parametrize(
    ("compute", "dtype"), [("float32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_every_model_computes_in_the_type_that_the_table_names(compute, dtype, under_the_rig):
    assert under_the_rig("types_computed_in", compute) == {dtype}


def test_every_node_is_in_the_table(under_the_rig):
    assert under_the_rig("unused_nodes") == []


@pytest.mark.parametrize("state", [*STATES[False], *STATES[True]])
def test_an_adapter_outside_its_range_leaves_a_plain_lora_on_int8s_kernel(state, under_the_rig):
    """Exactly, since the table has to allow int8 more than the kernel changes."""
    alone, idle, acting = under_the_rig("first_steps_on_int8", state)
    assert idle == alone != acting


def test_an_sdxl_checkpoint_is_saved_and_extracted_from_as_under_the_plain_patcher(under_the_rig):
    plain, _ = under_the_rig("sdxl_saved_and_extracted", False)
    assert under_the_rig("sdxl_saved_and_extracted", True) == (plain, [])


def test_a_model_that_is_not_loaded_takes_the_same_lora_names_under_dynamic_vram(under_the_rig):
    plain = under_the_rig("names_of_unloaded_models", False)
    assert all(plain.values()) and plain["flux as int8"] == plain["flux"]
    assert under_the_rig("names_of_unloaded_models", True) == plain


def test_a_blend_is_read_from_the_hosts_maps_and_is_saved_as_it_was_sampled(under_the_rig):
    assert under_the_rig("blend_from_maps") == (0, True)


@pytest.mark.parametrize(("dynamic", "option"), [(True, ""), (True, "high_ram"), (True, "fast_disk"), (False, "")])
def test_only_the_pins_that_the_host_gives_back_count_as_free_ram(dynamic, option, under_the_rig):
    pinned, counted, given_back = under_the_rig("ram_counted_and_given_back", dynamic, option)
    assert pinned > 0 and counted == given_back
    assert (given_back > 0) == (dynamic and not option)


def test_weights_stay_pinned_between_runs_with_a_range_and_unloading_unpins_them(under_the_rig):
    first, second, unloaded = under_the_rig("pins_after_runs_and_after_unloading")
    assert (0 < first <= second, unloaded) == (True, 0)


@pytest.mark.parametrize("state", [*STATES[False], *STATES[True]])
def test_norms_and_biases_keep_to_a_range(state, under_the_rig):
    assert under_the_rig("error_of_a_range_on_every_weight", state) < 1e-4
