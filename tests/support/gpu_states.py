"""The ways in which ComfyUI holds a model on a GPU, and the types that it computes in. Each can be switched on."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

PLAIN, PARTLY_UNLOADED, RESIDENT, STREAMED = "plain", "partly unloaded", "dynamic, resident", "dynamic, streamed"
STATES = {False: (PLAIN, PARTLY_UNLOADED), True: (RESIDENT, STREAMED)}
"""By whether dynamic VRAM is on."""
COMPUTE_TYPES = ("float32", "bf16", "fp16")


@contextmanager
def computing_in(name):
    """As on a GPU of that generation."""
    import comfy.model_management as management
    import torch
    from comfy.supported_models import ZImage

    with (
        # The host allows a Z-Image fp16 only at the published width.
        patch.object(ZImage, "supported_inference_dtypes", [torch.bfloat16, torch.float16, torch.float32]),
        patch.object(management, "should_use_bf16", lambda *arguments, **options: name == "bf16"),
        patch.object(management, "should_use_fp16", lambda *arguments, **options: name != "float32"),
        patch.dict(management.LORA_COMPUTE_DTYPES, clear=True),
    ):
        yield


@contextmanager
def dynamic_vram(on):
    """For the models that are loaded meanwhile."""
    import comfy.model_management
    import comfy.model_patcher as patchers

    with (
        patch.object(patchers, "CoreModelPatcher", patchers.ModelPatcherDynamic if on else patchers.ModelPatcher),
        patch("comfy.memory_management.aimdo_enabled", on),
    ):
        try:
            yield
        finally:
            comfy.model_management.unload_all_models()


@contextmanager
def held(state):
    import comfy.model_management as management

    load = management.load_models_gpu

    def load_then_lose_most(patchers, *arguments, **options):
        load(patchers, *arguments, **options)
        for patcher in patchers:
            patcher.partially_unload(patcher.offload_device, patcher.model_size() * 0.8)

    with ExitStack() as stack:
        if state == PARTLY_UNLOADED:
            stack.enter_context(patch.object(management, "load_models_gpu", load_then_lose_most))
        if state == STREAMED:  # the answer of a GPU that is full
            stack.enter_context(patch("comfy_aimdo.model_vbar.vbar_fault", lambda allocation: None))
        try:
            yield
        finally:
            management.unload_all_models()


@contextmanager
def second_device():
    """Gives a function that does what the stock MultiGPU CFG Split does, with the CPU as both devices."""
    import comfy.model_management as management
    import comfy.multigpu
    import torch

    devices = [management.get_torch_device(), torch.device("cpu", 1)]
    with (
        patch.object(management, "get_all_torch_devices", lambda **options: devices),
        patch.object(management, "set_torch_device", lambda device: None),
    ):
        yield lambda model: comfy.multigpu.create_multigpu_deepclones(model, 2)
