"""A node pack for the test servers, which looks at what ComfyUI's process is holding."""

import gc

import psutil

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


NODE_CLASS_MAPPINGS = {"CountHeldMerges": CountHeldMerges, "UseUpRam": UseUpRam}
