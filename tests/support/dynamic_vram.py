"""A stand-in for an NVIDIA GPU, under which ComfyUI takes its dynamic VRAM path on a CPU.

The patcher, the layers, model management, the pinning code and comfy-aimdo's host buffer are the real ones. The GPU's
memory and cudaHostRegister are stand-ins, and direct reads from the file are off. So it shows wrong values and
crashes, but not speed, streams or tensors on the wrong device. It changes the host for good: give it a process of its
own, and import it before anything from comfy.

Run as a program, it is ComfyUI's main.py with the stand-in.
"""

import atexit
import ctypes
import inspect
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import comfy_aimdo.control

assert comfy_aimdo.control.init(), "comfy-aimdo's library did not load"


class Vram:
    """One model's share of the GPU. A new epoch means that whatever was resident is gone."""

    def __init__(self):
        self.epoch = 1
        self.memory, self._end = {}, 0

    def prioritize(self):
        pass

    def loaded_size(self):
        return 0

    def alloc(self, size):
        address, self._end = self._end, self._end + size + 1
        return self, address, size

    def tensor_at(self, address, size):
        """Memory is taken at its first use, as on the GPU."""
        import comfy.model_management
        import torch

        if address not in self.memory:
            device = comfy.model_management.get_torch_device()
            self.memory[address] = torch.zeros(size, dtype=torch.uint8, device=device)
        return self.memory[address]


def _stand_in_for_the_driver():
    import comfy_aimdo.host_buffer
    import comfy_aimdo.model_mmap
    import comfy_aimdo.model_vbar as vbar
    import comfy_aimdo.torch
    import torch

    vbar.vbar_fault = lambda allocation: (ctypes.c_uint32 * 1)(allocation[0].epoch)
    vbar.vbar_unpin = lambda allocation: None
    vbar.vbars_analyze = lambda device=None: 0
    vbar.vbars_reset_watermark_limits = lambda: None
    comfy_aimdo.torch.aimdo_to_tensor = lambda allocation, device: allocation[0].tensor_at(*allocation[1:])

    buffer = comfy_aimdo.host_buffer.HostBuffer
    truncate = buffer.truncate
    buffer.__del__ = lambda self: None  # freeing and unregistering call the CUDA driver
    buffer.truncate = lambda self, size, do_unregister=True: truncate(self, size, False)
    atexit.register(setattr, comfy_aimdo.model_mmap.ModelMMAP, "__del__", lambda self: None)  # its library goes first
    runtime = SimpleNamespace(cudaHostRegister=lambda at, size, flags: int(not size), cudaHostUnregister=lambda at: 0)
    torch.cuda.cudart = lambda: runtime


def _take_the_cpu_for_a_gpu():
    import comfy.model_patcher
    import comfy.ops

    def unload(patcher, device_to, memory_to_free=0, force_patch_weights=False):
        patcher._vbar_get().epoch += 1
        return patcher.restore_loaded_backups()

    dynamic = comfy.model_patcher.ModelPatcherDynamic
    dynamic.__new__ = lambda kind, *arguments, **options: object.__new__(kind)  # it sends a CPU to the plain patcher
    dynamic._vbar_get = lambda self, create=False: self.model.dynamic_vbars.setdefault(0, Vram())
    dynamic.partially_unload = unload

    source = inspect.getsource(comfy.ops.cast_bias_weight)
    tests = {
        " and comfy.model_management.is_device_cpu(device):": " and False:",
        " and s.weight.device != device:": ":",
    }
    for test, instead in tests.items():
        assert f'hasattr(s, "_v"){test}' in source, "this host's cast_bias_weight is not 0.30's"
        source = source.replace(f'hasattr(s, "_v"){test}', f'hasattr(s, "_v"){instead}')
    exec(source, comfy.ops.__dict__)  # noqa: S102


def install():
    """Put the GPU in. Models are dynamic only once the host is switched to that, as main.py does."""
    import comfy.memory_management
    import comfy.model_management

    _stand_in_for_the_driver()
    _take_the_cpu_for_a_gpu()
    comfy.model_management.MAX_PINNED_MEMORY = 4 << 30
    comfy.memory_management.read_tensor_file_slice_into = lambda *arguments, **options: False


if __name__ == "__main__":
    del sys.argv[0]  # leaving main.py and its arguments
    sys.path[:1] = [sys.argv[0].removesuffix("main.py"), str(Path(__file__).parents[1])]
    import comfy.options

    comfy.options.enable_args_parsing()
    install()
    import comfy.memory_management
    import comfy.model_management
    import comfy.model_patcher

    from support import shortcuts

    shortcuts.install()
    comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
    comfy.memory_management.aimdo_enabled = True
    comfy.model_management.should_use_bf16 = lambda *arguments, **options: True
    runpy.run_path(sys.argv[0], run_name="__main__")
