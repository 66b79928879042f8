"""Stand-ins for what other packs' nodes do. The test servers load it as a node pack."""

import hashlib
from functools import partial
from pathlib import Path
from types import SimpleNamespace


def _node(required, returns, **attributes):
    """Make a node class of a function."""

    def make(function):
        members = {
            "INPUT_TYPES": classmethod(lambda cls: {"required": required}),
            "RETURN_TYPES": returns,
            "FUNCTION": "run",
            "run": staticmethod(function),
        }
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), members | attributes)
        return function

    return make


NODE_CLASS_MAPPINGS = {}
_MODEL = {"model": ("MODEL",)}


@_node(_MODEL, ("PIPE",))
def ToPipe(model):
    return ({"model": model},)


@_node({"pipe": ("PIPE",)}, ("MODEL",))
def FromPipe(pipe):
    return (pipe["model"],)


@_node({"first": ("*",), "second": ("*",), "use_second": ("BOOLEAN", {})}, ("*",))
def Switch(first, second, use_second):
    return (second if use_second else first,)


@_node({"numbers": ("STRING", {})}, ("FLOAT",), OUTPUT_IS_LIST=(True,))
def FloatList(numbers):
    return ([float(number) for number in numbers.split()],)


@_node(_MODEL, (), OUTPUT_NODE=True)
def ReadPatches(model):
    """Shows what the patches add to one weight, as an extractor finds it."""
    import comfy.lora
    import torch

    key = "diffusion_model.blocks.0.mlp.layer1.weight"
    zeros = torch.zeros(model.model.get_parameter(key).shape)
    return {"ui": {"change": [comfy.lora.calculate_weight(model.patches.get(key, []), zeros, key).tolist()]}}


@_node(_MODEL | {"stem": ("STRING", {})}, ("MODEL",), IS_CHANGED=staticmethod(lambda **inputs: float("nan")))
def LoraByStem(model, stem):
    """Finds its file by a name without folder or suffix."""
    import folder_paths

    import nodes

    name = next(name for name in folder_paths.get_filename_list("loras") if Path(name).stem == stem)
    return nodes.LoraLoaderModelOnly().load_lora_model_only(model, name, 1.0)


def _negated(block, *arguments, **options):
    return -type(block).forward(block, *arguments, **options)


@_node(_MODEL, ("MODEL",))
def NegateMlp(model):
    """Patches a layer with a function that holds that layer, as NegPip does."""
    clone = model.clone()
    path = "diffusion_model.blocks.0.mlp"
    clone.add_object_patch(f"{path}.forward", partial(_negated, clone.get_model_object(path)))
    return (clone,)


@_node({"value": ("FLOAT", {"default": 0.0})}, ("FLOAT",))
def LoopStart(value):
    return (value,)


class LoopEnd:
    """Runs all that lies between LoopStart and itself again, with `step` added to the value, `turns` times in all."""

    RETURN_TYPES = ("*",)
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        required = {"result": ("*",), "turns": ("INT", {"default": 2}), "step": ("FLOAT", {"max": 1e9})}
        return {"required": required, "hidden": {"graph": "DYNPROMPT", "own_id": "UNIQUE_ID"}}

    def run(self, result, turns, step, graph, own_id):
        from comfy_execution.graph_utils import GraphBuilder, is_link

        if turns == 1:
            return (result,)
        builder, copies = GraphBuilder(), {}

        def copy_of(node_id):
            """None for a node outside the loop."""
            if node_id not in copies:
                node = graph.get_node(node_id)
                inputs = dict(node["inputs"])
                if node["class_type"] == "LoopStart":
                    inputs["value"] += step
                for name, value in node["inputs"].items():
                    if is_link(value) and copy_of(value[0]):
                        inputs[name] = copy_of(value[0]).out(value[1])
                copies[node_id] = None
                if inputs != node["inputs"]:
                    copies[node_id] = builder.node(node["class_type"], **inputs)
                    copies[node_id].set_override_display_id(graph.get_display_node_id(node_id))
            return copies[node_id]

        end = copy_of(own_id)
        end.set_input("turns", turns - 1)
        return {"result": (end.out(0),), "expand": builder.finalize()}


NODE_CLASS_MAPPINGS["LoopEnd"] = LoopEnd


@_node({"image": ("IMAGE",)}, ("IMAGE",), OUTPUT_NODE=True)
def PreviewAndInvert(image):
    return (1 - image,)


@_node({"image": ("IMAGE",)}, ("IMAGE",), OUTPUT_NODE=True)
def PreviewAndDim(image):
    """Hands on a dark picture as it is, and dims a bright one."""
    return (image / 2 if image.mean() > 0.5 else image,)


@_node({"image": ("IMAGE",), "value": ("FLOAT", {"default": 0.0, "step": 0.01})}, ("IMAGE",))
def AddToImage(image, value):
    if value == 0.13:
        raise ValueError("That is unlucky.")
    return (image + value,)


@_node({"image": ("IMAGE",), "loras.0.strength": ("FLOAT", {"default": 1.0, "step": 0.01})}, ("IMAGE",))
def NestedInputs(image, **rows):
    """Names an input as a newer host's LoadLoraModel does."""
    return (image * rows["loras.0.strength"],)


@_node({"text": ("STRING", {"multiline": True, "dynamicPrompts": True})}, ("IMAGE",))
def DrawText(text):
    import torch

    return (torch.tensor(list(hashlib.sha384(text.encode()).digest())).reshape(1, 4, 4, 3) / 255,)


class _AnyRow(dict):
    def __contains__(self, name):
        return True

    def __missing__(self, name):
        return ("*",)


class RowLoader:
    """Takes rows as objects, in inputs that it does not declare, as Power Lora Loader does. It draws what they say."""

    RETURN_TYPES = ("IMAGE",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}, "optional": _AnyRow()}

    def run(self, **rows):
        return DrawText(str([(row["lora"], float(row["strength"])) for row in rows.values() if row["on"]]))


class HostLoopEnd(LoopEnd):
    """Has the mark that a newer host gives the ends of its own loops."""

    OUTPUT_NODE = False

    @classmethod
    def define_schema(cls):
        return SimpleNamespace(loop_boundary="end")


NODE_CLASS_MAPPINGS |= {"RowLoader": RowLoader, "HostLoopEnd": HostLoopEnd}


@_node({"lora_stack": ("LORA_STACK",)}, (), OUTPUT_NODE=True)
def OtherApplier(lora_stack):
    return {"ui": {"names": [name for name, _, _ in lora_stack]}}


def cropped_as_a_detailer_does(conditioning, image_size, box):
    """Impact Pack's scales x by the mask's height over the picture's, and y by the widths. `box` is in pixels."""
    height, width = image_size
    cropped = []
    for states, prompt in conditioning:
        if "mask" in prompt:
            across, down = prompt["mask"].shape[1] / height, prompt["mask"].shape[2] / width
            left, top, right, bottom = (
                round(edge * scale) for edge, scale in zip(box, [across, down] * 2, strict=True)
            )
            prompt = prompt | {"mask": prompt["mask"][:, top:bottom, left:right]}
        cropped.append([states, prompt])
    return cropped
