"""Everything that Weightloom uses of ComfyUI, in one place.

Names are looked up when they are used, so a ComfyUI that lacks one still registers the pack, and
only the nodes that need it say so. tests/loaders/host/test_api.py checks each entry.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

from ..core.errors import WeightloomError

_T5_OPTIONS = ("dtype_t5", "t5_quantization_metadata")
_QWEN3_OPTIONS = ("dtype_llama", "llama_quantization_metadata")

# module:name, and the arguments that we pass to it by keyword.
FUNCTIONS: dict[str, tuple[str, ...]] = {
    "comfy.cli_args:args": (),
    "comfy.conds:CONDConstant": (),
    "comfy.diffusers_convert:convert_vae_state_dict": (),
    "comfy.ldm.anima.lllite:AnimaLLLite": ("device", "operations"),
    "comfy.ldm.anima.model:LLMAdapter": (
        *("source_dim", "target_dim", "model_dim", "num_layers", "num_heads"),
        *("dtype", "operations"),
    ),
    "comfy.ldm.lumina.controlnet:ZImage_Control": (
        *("dim", "n_heads", "n_kv_heads", "multiple_of", "ffn_dim_multiplier", "n_control_layers"),
        *("additional_in_dim", "refiner_control", "broken", "device", "dtype", "operations"),
    ),
    "comfy.lora:calculate_weight": (),
    "comfy.lora:model_lora_keys_clip": (),
    "comfy.lora:model_lora_keys_unet": (),
    "comfy.memory_management:RAM_CACHE_HEADROOM": (),
    "comfy.memory_management:extra_ram_release": (),
    "comfy.model_base:model_sampling": (),
    "comfy.model_detection:convert_diffusers_mmdit": (),
    "comfy.model_detection:detect_unet_config": ("metadata",),
    "comfy.model_detection:model_config_from_diffusers_unet": (),
    "comfy.model_detection:model_config_from_unet": ("metadata",),
    "comfy.model_detection:unet_prefix_from_state_dict": (),
    "comfy.model_management:archive_model_dtypes": (),
    "comfy.model_management:current_loaded_models": (),
    "comfy.model_management:ensure_pin_budget": (),
    "comfy.model_management:free_memory": ("keep_loaded",),
    "comfy.model_management:get_torch_device": (),
    "comfy.model_management:minimum_inference_memory": (),
    "comfy.model_management:text_encoder_device": (),
    "comfy.model_management:throw_exception_if_processing_interrupted": (),
    "comfy.model_management:unet_dtype": ("model_params", "supported_dtypes", "weight_dtype"),
    "comfy.model_management:unet_manual_cast": (),
    "comfy.model_management:unet_offload_device": (),
    "comfy.model_patcher:CoreModelPatcher": ("load_device", "offload_device"),
    "comfy.model_patcher:LowVramPatch": (),
    "comfy.model_patcher:ModelPatcher": ("load_device", "offload_device"),
    "comfy.model_sampling:EDM": (),
    "comfy.model_sampling:EPS": (),
    "comfy.model_sampling:ModelSamplingContinuousEDM": (),
    "comfy.model_sampling:ModelSamplingDiscrete": (),
    "comfy.model_sampling:V_PREDICTION": (),
    "comfy.ops:manual_cast": (),
    "comfy.ops:pick_operations": ("model_config",),
    "comfy.patcher_extension:CallbacksMP": (),
    "comfy.patcher_extension:PatcherInjection": (),
    "comfy.patcher_extension:WrappersMP": (),
    "comfy.patcher_extension:copy_nested_dicts": (),
    "comfy.quant_ops:QUANT_ALGOS": (),
    "comfy.quant_ops:QuantizedTensor": (),
    "comfy.sd:CLIP": (
        *("embedding_directory", "tokenizer_data", "parameters", "state_dict", "model_options"),
        "disable_dynamic",
    ),
    "comfy.sd:CLIPType": (),
    "comfy.sd:VAE": ("sd", "metadata", "device"),
    "comfy.sd:detect_te_model": (),
    "comfy.sd:load_text_encoder_state_dicts": ("clip_type", "model_options"),
    "comfy.supported_models:Anima": (),
    "comfy.supported_models:ZImage": (),
    "comfy.supported_models_base:BASE": (),
    "comfy.supported_models_base:ClipTarget": (),
    "comfy.text_encoders.anima:AnimaTokenizer": (),
    "comfy.text_encoders.anima:te": _QWEN3_OPTIONS,
    "comfy.text_encoders.cogvideo:CogVideoXTokenizer": (),
    "comfy.text_encoders.cogvideo:cogvideo_te": _T5_OPTIONS,
    "comfy.text_encoders.genmo:MochiT5Tokenizer": (),
    "comfy.text_encoders.genmo:mochi_te": _T5_OPTIONS,
    "comfy.text_encoders.lt:LTXVT5Tokenizer": (),
    "comfy.text_encoders.pixart_t5:PixArtTokenizer": (),
    "comfy.text_encoders.pixart_t5:pixart_te": _T5_OPTIONS,
    "comfy.text_encoders.sd3_clip:SD3Tokenizer": (),
    "comfy.text_encoders.sd3_clip:sd3_clip": ("clip_l", "clip_g", *_T5_OPTIONS),
    "comfy.text_encoders.wan:WanT5Tokenizer": (),
    "comfy.text_encoders.wan:te": _T5_OPTIONS,
    "comfy.text_encoders.z_image:ZImageTokenizer": (),
    "comfy.text_encoders.z_image:te": _QWEN3_OPTIONS,
    "comfy.utils:ProgressBar": ("node_id",),
    "comfy.utils:detect_layer_quantization": (),
    "comfy.utils:get_attr": (),
    "comfy.utils:load_torch_file": (),
    "comfy.utils:repeat_to_batch_size": (),
    "comfy.utils:weight_dtype": (),
    "comfy.weight_adapter:BypassInjectionManager": (),
    "comfy.weight_adapter:WeightAdapterBase": (),
    "comfy_api.latest._io:get_finalized_class_inputs": (),
    "comfy_execution.graph:DynamicPrompt": (),
    "comfy_execution.progress:get_progress_state": (),
    "comfy_execution.utils:get_executing_context": (),
    "comfyui_version:__version__": (),
    "execution:IsChangedCache": (),
    "execution:validate_inputs": (),
    "folder_paths:cache_helper": (),
    "folder_paths:get_annotated_filepath": (),
    "folder_paths:get_folder_paths": (),
    "folder_paths:get_output_directory": (),
    "folder_paths:get_save_image_path": (),
    "folder_paths:get_temp_directory": (),
    "folder_paths:recursive_search": (),
    "nodes:NODE_CLASS_MAPPINGS": (),
    "nodes:NODE_DISPLAY_NAME_MAPPINGS": (),
    "server:PromptServer": (),
}

# What we use on the host's objects, by their class. Under a module's name is what that module sets on other objects.
MEMBERS: dict[str, tuple[str, ...]] = {
    "comfy.cli_args:args": ("disable_metadata", "fast_disk", "high_ram"),
    "comfy.conds:CONDRegular": ("cond",),
    "comfy.controlnet:ControlBase": ("previous_controlnet", "set_previous_controlnet"),
    "comfy.latent_formats:Wan21": ("latents_mean", "latents_std"),
    "comfy.ldm.anima.model:Anima": ("llm_adapter",),
    "comfy.model_base:BaseModel": (
        *("current_patcher", "diffusion_model", "extra_conds", "get_dtype", "get_dtype_inference"),
        *("load_model_weights", "manual_cast_dtype", "model_config", "model_sampling", "model_type"),
    ),
    "comfy.model_patcher": ("_v", "model_lowvram"),
    "comfy.model_patcher:ModelPatcher": (
        *("add_patches", "attachments", "backup", "cached_patcher_init", "callbacks", "clone"),
        *("add_callback_with_key", "add_object_patch", "additional_models", "force_cast_weights"),
        *("add_wrapper_with_key", "get_wrappers", "patches_uuid", "set_injections"),
        *("loaded_ram_size", "remove_injections"),
        *("get_free_memory", "get_model_object", "load_device", "object_patches_backup", "offload_device"),
        *("forced_hooks", "hook_backup", "hook_patches", "injections", "is_dynamic", "model"),
        *("model_options", "object_patches", "patches", "set_attachments", "weight_wrapper_patches", "wrappers"),
    ),
    "comfy.model_sampling:ModelSamplingDiscrete": ("percent_to_sigma", "sigma_max", "sigma_min", "zsnr"),
    "comfy.ops": ("comfy_need_lazy_init_bias",),
    "comfy.ops:CastWeightBiasOp": ("weight_function",),
    "comfy.patcher_extension:CallbacksMP": ("ON_CLEANUP", "ON_LOAD", "ON_PRE_RUN"),
    "comfy.patcher_extension:PatcherInjection": ("inject",),
    "comfy.patcher_extension:WrapperExecutor": ("class_obj",),
    "comfy.patcher_extension:WrappersMP": ("APPLY_MODEL", "CALC_COND_BATCH", "OUTER_SAMPLE", "PREDICT_NOISE"),
    "comfy.samplers:CFGGuider": ("conds", "model_options", "model_patcher"),
    "comfy.sd:CLIP": ("clone", "cond_stage_model", "patcher", "tokenizer"),
    "comfy.sd:CLIPType": ("STABLE_DIFFUSION", "WAN"),
    "comfy.sd:VAE": ("first_stage_model", "patcher"),
    "comfy.supported_models:Anima": (
        *("clip_target", "custom_operations", "get_model", "model_type", "quant_config", "sampling_settings"),
        *("process_clip_state_dict", "process_unet_state_dict", "process_vae_state_dict", "set_inference_dtype"),
        *("process_clip_state_dict_for_saving", "process_unet_state_dict_for_saving", "unet_config"),
        *("process_vae_state_dict_for_saving", "supported_inference_dtypes", "vae_key_prefix"),
    ),
    "comfy.supported_models_base:ClipTarget": ("clip", "params"),
    "comfy.utils": ("_comfy_tensor_file_slice",),
    "comfy.utils:ProgressBar": ("update_absolute",),
    "comfy.weight_adapter.bypass": ("is_conv", "multiplier"),
    "comfy.weight_adapter:BypassInjectionManager": ("adapters",),
    "comfy.weight_adapter:LoRAAdapter": ("calculate_weight", "g", "h", "weights"),
    "comfy_api.latest._io:ComfyNode": ("ACCEPT_ALL_INPUTS", "GET_SCHEMA", "INPUT_TYPES", "OUTPUT_NODE", "RETURN_TYPES"),
    "comfy_execution.graph:DynamicPrompt": ("all_node_ids", "get_display_node_id", "get_node", "get_real_node_id"),
    "comfy_execution.progress:ProgressRegistry": ("dynprompt", "register_handler"),
    "comfy_execution.utils:ExecutionContext": ("node_id", "prompt_id"),
    "comfy_extras.nodes_easycache:EasyCacheHolder": ("relative_transformation_rate", "reset"),
    "comfy_extras.nodes_easycache:LazyCacheHolder": ("relative_transformation_rate", "reset"),
    "execution:PromptQueue": ("get_current_queue_volatile", "get_history"),
    "folder_paths:CacheHelper": ("active", "get", "set"),
    "server:PromptServer": (
        *("add_on_prompt_handler", "client_id", "instance", "loop", "prompt_queue", "routes", "send_sync"),
    ),
}

# Members that we look for, and do without: those of a newer ComfyUI, and of ComfyUI-GGUF's layers and tensors.
OPTIONAL_MEMBERS = (
    *("comfy_attention", "comfy_force_forward", "loop_boundary"),
    "RELATIVE_PYTHON_MODULE",  # which the host gives every node class outside its nodes.py
    *("cast_bias_weight", "tensor_shape", "tensor_type"),
)

# Used where a ComfyUI newer than the oldest supported one has them.
OPTIONAL = ("comfy.storage:model_fast_disk",)


def _lacks(name: str) -> WeightloomError:
    return WeightloomError(f"This ComfyUI has no {name}, which this node needs. Update both ComfyUI and Weightloom.")


def host(name: str) -> Any:
    """Look up a listed module:name in ComfyUI. Raises WeightloomError if this ComfyUI lacks it."""
    assert name in FUNCTIONS or name in OPTIONAL, f"add {name} to the list above"
    module, _, attribute = name.partition(":")
    try:
        return reduce(getattr, attribute.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise _lacks(f"{module}.{attribute}") from error


def running_server() -> Any:
    """The host's server, or None in a program that runs the nodes without one."""
    return getattr(host("server:PromptServer"), "instance", None)


def _is_the_hosts(thing: object) -> bool:
    kind = thing if isinstance(thing, type) else type(thing)
    packages = {re.split("[.:]", owner)[0] for owner in MEMBERS}
    return any(base.__module__.partition(".")[0] in packages for base in kind.__mro__)


@contextmanager
def explained() -> Iterator[None]:
    """Turn a missing member of a host object, or a keyword that is no longer taken, into our own error."""
    try:
        yield
    except AttributeError as error:
        is_listed = any(error.name in names for names in MEMBERS.values())
        if not is_listed or not _is_the_hosts(error.obj):
            raise
        raise _lacks(f"{type(error.obj).__name__}.{error.name}") from error
    except TypeError as error:
        function, separator, rest = str(error).partition("() got an unexpected keyword argument ")
        if not separator:
            raise
        keyword = rest.split("'")[1]
        if not any(keyword in keywords for keywords in FUNCTIONS.values()):
            raise
        quoted_keyword = rest.split(".")[0]  # Python may go on to suggest another
        raise _lacks(f"{function} that takes {quoted_keyword}") from error
