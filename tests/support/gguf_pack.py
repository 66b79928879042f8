"""A stand-in for ComfyUI-GGUF, with what matters to us of it.

Its weights are a file's bytes. A layer unpacks its own in a method, applies the patches that the patcher has hung on
it, and runs no weight function.
"""

import gguf
import torch

Q8_0 = gguf.GGMLQuantizationType.Q8_0


class PackedWeight(torch.Tensor):
    patches = ()

    def detach(self):
        return self


def _unpacked(weight):
    return torch.from_numpy(gguf.dequantize(weight.as_subclass(torch.Tensor).numpy(), Q8_0))


class PackedLinear(torch.nn.Module):
    comfy_cast_weights = True
    weight_function = bias_function = ()

    def __init__(self, layer):
        super().__init__()
        self.in_features, self.out_features = layer.in_features, layer.out_features
        packed = torch.from_numpy(gguf.quantize(layer.weight.detach().float().numpy(), Q8_0)).as_subclass(PackedWeight)
        packed.tensor_type, packed.tensor_shape = Q8_0, layer.weight.shape
        self.weight, self.bias = torch.nn.Parameter(packed, requires_grad=False), layer.bias

    def cast_bias_weight(self, input):
        import comfy.lora

        return comfy.lora.calculate_weight(self.weight.patches, _unpacked(self.weight), "").to(input), self.bias

    def forward(self, input):
        return torch.nn.functional.linear(input, *self.cast_bias_weight(input))


def as_gguf(model, layers):
    """Pack some layers of a newly loaded model. It returns the new MODEL, and those weights' values."""
    import comfy.model_patcher
    import comfy.utils

    class Patcher(comfy.model_patcher.ModelPatcher):
        def patch_weight_to_device(self, key, *arguments, **options):
            weight = comfy.utils.get_attr(self.model, key)
            if not isinstance(weight, PackedWeight):
                return super().patch_weight_to_device(key, *arguments, **options)
            weight.patches = self.patches.get(key, ())
            return None

    inner, values = model.model.diffusion_model, {}
    for name in layers:
        path = name.removesuffix(".weight")
        inner.set_submodule(path, PackedLinear(inner.get_submodule(path)))
        values[name] = _unpacked(inner.get_parameter(name))
    return Patcher(model.model, model.load_device, model.offload_device), values
