"""A node pack for the test servers, which looks at what ComfyUI's process is holding."""

import gc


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


NODE_CLASS_MAPPINGS = {"CountHeldMerges": CountHeldMerges}
