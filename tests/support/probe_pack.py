"""A node pack for the test servers, which looks at what ComfyUI's process is holding, and feeds its samplers."""

import gc

import psutil
import torch

_virtual_memory = psutil.virtual_memory


class CountHeldMerges:
    """Passes a picture on, and shows how many of the small Animas have weights that are no map of a file."""

    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "count"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"image": ("IMAGE",)}}

    def count(self, image):
        import comfy.model_base

        gc.collect()
        held = 0
        for model in gc.get_objects():
            if type(model) is comfy.model_base.Anima:
                inner = dict.__getitem__(model._modules, "diffusion_model")  # as it is, with nothing computed
                weight = getattr(inner.blocks[0].mlp.layer1, "weight", None)
                is_mapped = weight is not None and hasattr(weight.untyped_storage(), "_comfy_tensor_file_slice")
                held += weight is not None and not weight.is_meta and not is_mapped
        return {"ui": {"held": [held]}, "result": (image,)}


class UseUpRam:
    """Has the system say from now on that RAM is full, or tell the truth again."""

    RETURN_TYPES = ()
    FUNCTION = "use_up"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"is_full": ("BOOLEAN",)}}

    @classmethod
    def IS_CHANGED(cls, is_full):
        return float("nan")

    def use_up(self, is_full):
        psutil.virtual_memory = (lambda: _virtual_memory()._replace(available=1000)) if is_full else _virtual_memory
        return {}


class FixedPrompt:
    """Random states in place of a text encoder's, whose vocabulary alone is a hundred times the small models."""

    RETURN_TYPES = ("CONDITIONING",)
    FUNCTION = "encode"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"family": (["anima", "z_image"],)}}

    def encode(self, family):
        generator = torch.Generator().manual_seed(5)
        if family == "z_image":
            return ([[torch.randn(1, 6, 2560, generator=generator), {}]],)
        ids = {"t5xxl_ids": torch.tensor([5, 6, 7, 1]), "t5xxl_weights": torch.ones(4)}
        return ([[torch.randn(1, 6, 1024, generator=generator), ids]],)


NODE_CLASS_MAPPINGS = {"CountHeldMerges": CountHeldMerges, "UseUpRam": UseUpRam, "FixedPrompt": FixedPrompt}
