"""Jobs and nodes on a second device that is as strict as CUDA. The cases are in support/device_cases.py."""

import pytest
from support.gpu_graphs import ADAPTERS
from support.gpu_states import PARTLY_UNLOADED, PLAIN, RESIDENT, STREAMED
from support.own_process import own_process

from weightloom.loaders.merge.methods import METHODS
from weightloom.loaders.quant.precision import PRECISIONS


@pytest.fixture(scope="module")
def on_device():
    with own_process("support.device_cases") as call:
        yield call


def test_the_device_allows_and_refuses_what_cuda_does(on_device):
    assert on_device("failed_controls") == []


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_precision_is_written_and_read_as_on_the_cpu(precision, on_device):
    on_device("write_and_read", precision)


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_an_adapter_is_baked_and_factorised_as_on_the_cpu(adapter, on_device):
    on_device("bake_and_factorise", adapter)


@pytest.mark.parametrize("method", METHODS)
def test_a_merge_is_as_on_the_cpu(method, on_device):
    on_device("merge", method)


@pytest.mark.parametrize("options", [{"rank": 8}, {"max_size": "300KB"}], ids=str)
def test_an_extraction_is_as_on_the_cpu(options, on_device):
    on_device("extract", options)


@pytest.mark.parametrize(
    ("error_type", "message"),
    [
        ("OutOfMemoryError", "Allocation on device "),
        ("OutOfMemoryError", "In words that no torch has used yet"),
        ("AcceleratorError", "CUDA error: out of memory"),
        ("RuntimeError", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasGemmEx(handle, opa, opb)`"),
        ("RuntimeError", "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
        ("RuntimeError", "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR, when calling `cusolverDnCreate(handle)`"),
    ],
)
def test_a_full_gpu_hands_over_to_the_cpu_however_it_says_so(error_type, message, on_device):
    on_device("full_gpu", error_type, message)


def test_another_fault_is_not_taken_for_a_full_gpu(on_device):
    on_device("another_fault_is_not_taken_for_a_full_gpu")


def test_a_device_without_float64_and_fp8_hands_over_to_the_cpu(on_device):
    on_device("device_without_float64_and_fp8")


def test_a_rebuild_that_differs_names_the_device_option(on_device):
    on_device("rebuild_on_another_device")


@pytest.mark.parametrize("kind", ["ties", "OFT to FP8", "q4_k", "extract"])
def test_a_job_takes_no_more_gpu_memory_than_it_asks_for(kind, on_device):
    on_device("peak_is_within_the_estimate", kind)


@pytest.mark.parametrize(
    ("family", "precision", "held_as"),
    [
        ("anima", "keep", PLAIN),
        ("z_image", "int8", STREAMED),
        ("z_image", "nvfp4", PARTLY_UNLOADED),
        ("flux", "fp8_scaled", RESIDENT),
        ("qwen3", "fp8_scaled", RESIDENT),
        ("wan", "keep", PLAIN),
    ],
)
def test_the_nodes_give_what_they_give_on_the_cpu(family, precision, held_as, on_device):
    on_device("nodes", family, precision, held_as)


@pytest.mark.parametrize("saved_on_cpu", [False, True])
def test_ties_that_the_gpu_computed_is_not_taken_for_edited_but_an_edit_is(saved_on_cpu, on_device):
    on_device("a_merge_from_the_gpu_is_not_taken_for_edited", saved_on_cpu)


@pytest.mark.parametrize("job", ["load", "save", "extract", "copy"])
def test_the_host_is_asked_to_make_room(job, on_device):
    on_device("the_host_makes_room", job)


def test_a_blend_straight_in_bf16_is_float32s_rounded_once(on_device):
    assert on_device("blend_differences") == [0, 0]
