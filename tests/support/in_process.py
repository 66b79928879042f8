"""Run nodes, ours and the stock ones, in this process."""

import asyncio
import gc
import os
import re
import shutil
import sys
from pathlib import Path

import torch
from environment import comfyui_path

from support.random_models import write

_SAVE_DEFAULTS = {"filename_prefix": "scratch/saved", "precision": "keep", "layout": "native"}
_EXTRAS = ("model_merging", "model_patch", "lora_debug", "model_advanced", "hooks", "torch_compile", "easycache")


class Host:
    """The real ComfyUI, started on a base folder. There can be one in a process."""

    def __init__(self, base, *, cpu=True):
        self.base, self.report = base, None
        sys.path.insert(0, str(comfyui_path()))
        from comfy.cli_args import args

        args.cpu, args.base_directory = cpu, str(base)
        import comfy.model_management
        import folder_paths

        import nodes
        from weightloom.nodes.extension import NODES

        for folder in ("checkpoints", "diffusion_models", "clip", "vae", "loras"):  # as main.py does
            folder_paths.add_model_folder_path(folder, str(base / "output" / folder))
        for extra in _EXTRAS:
            assert asyncio.run(nodes.load_custom_node(str(comfyui_path() / "comfy_extras" / f"nodes_{extra}.py")))
        self.management, self._stock = comfy.model_management, nodes.NODE_CLASS_MAPPINGS
        self.nodes = {node.ID.removeprefix("Weightloom"): node for node in NODES}
        self.used = set()
        """Which of our nodes have run."""

    def reset(self):
        self.management.unload_all_models()
        for folder in [*self.base.glob("models/*/scratch"), *self.base.glob("output/*/scratch")]:
            shutil.rmtree(folder, ignore_errors=True)

    def put(self, folder, name, tensors, prefix="", metadata=None):
        """Write a model for this test alone, and give its name in the drop-down."""
        write(self.base / "models" / folder / "scratch" / f"{name}.safetensors", tensors, prefix, metadata)
        return f"scratch/{name}.safetensors"

    def ours(self, node, **inputs):
        self.used.add(node)
        output = self.nodes[node].execute(**inputs)
        self.report = output.ui["weightloom"][0] | {"text": output.ui["text"][0]}
        return output.args[0] if len(output.args) == 1 else output.args

    def stock(self, node, **inputs):
        kind = self._stock[node]
        outputs = getattr(kind(), kind.FUNCTION)(**inputs)
        outputs = getattr(outputs, "args", outputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def model(self, name, precision="keep", **inputs):
        loader = "ZImageLoader" if "z_image" in name else "AnimaLoader"
        return self.ours(loader, model_name=name, precision=precision, **inputs)

    def stock_model(self, name, weight_dtype="default"):
        return self.stock("UNETLoader", unet_name=name, weight_dtype=weight_dtype)

    def stack(self, name, strength=1.0, **inputs):
        return self.ours("LoraStack", lora_name=name, strength_model=strength, strength_clip=strength, **inputs)

    def save(self, node="SaveModel", **inputs):
        """The saved file's path, and its name in the drop-downs."""
        defaults = {"filename_prefix": "scratch/saved"} if node.endswith("Lora") else _SAVE_DEFAULTS
        shutil.rmtree(Path(os.environ["WEIGHTLOOM_CACHE"], "receipts"), ignore_errors=True)  # so that it does write
        self.ours(node, **defaults | inputs)
        relative = re.search("In the output folder: (.*)", self.report["text"])[1]
        return self.base / "output" / relative, relative.partition("/")[2]

    def sample(self, model, *, steps=2, size=64, tokens=6, on_step=None, foreign=None):
        """What the stock sampler makes of fixed noise and a fixed prompt, less the noise."""
        import comfy.sample

        noise, prompt = self.noise_and_prompt(model, size, tokens, foreign)
        settings = (steps, 1.0, "euler", "simple", prompt, prompt, torch.zeros_like(noise))
        samples = comfy.sample.sample(model, noise, *settings, callback=on_step, disable_pbar=True, seed=0)
        return model.model.process_latent_in(samples).float().cpu() - noise

    def sample_in_turn(self, models, size=32, steps=2, *, scheduler="simple", cfg=1.0, denoise=1.0):
        """The same with a stock sampler for each model, each taking over for its share of the steps."""
        import comfy.sample

        noise, prompt = self.noise_and_prompt(models[0], size, 6, None)
        negative = [[-states, extra] for states, extra in prompt]
        latent, share = torch.zeros_like(noise), steps // len(models)
        for turn, model in enumerate(models):
            part = {"start_step": turn * share, "last_step": (turn + 1) * share, "disable_pbar": True, "seed": 0}
            settings = (steps, cfg, "euler", scheduler, prompt, negative, latent, denoise)
            latent = comfy.sample.sample(model, noise * (turn == 0), *settings, **part)
        return models[0].model.process_latent_in(latent).float().cpu() - noise

    def noise_and_prompt(self, model, size, tokens=6, foreign=None):
        generator, inner = torch.Generator().manual_seed(5), model.model.diffusion_model
        side = (size // 8, size // 8)
        if foreign:
            extra = {"pooled_output": torch.ones(1, foreign.pooled)} if foreign.pooled else {}
            extra |= {"attention_mask": torch.ones(1, tokens)} if foreign.needs_mask else {}
            shape, side, prompt = (
                (1, *foreign.latent),
                (),
                [[torch.randn(1, tokens, foreign.context, generator=generator), extra]],
            )
        elif hasattr(inner, "llm_adapter"):
            extra = {"t5xxl_ids": torch.tensor([5, 6, 7, 1]), "t5xxl_weights": torch.ones(4)}
            shape, prompt = (1, 16, 1), [[torch.randn(1, tokens, 1024, generator=generator), extra]]
        else:
            width = inner.cap_embedder[1].in_features
            shape, prompt = (1, 16), [[torch.randn(1, tokens, width, generator=generator), {}]]
        return torch.randn(*shape, *side, generator=generator), prompt

    def denoise(self, model, *, memory=None):
        """One step of the denoiser on fixed inputs. With `memory`, only that many bytes stay resident."""
        if memory is None:
            self.management.load_models_gpu([model])
        else:
            self.management.unload_all_models()
            model.patch_model(model.load_device, lowvram_model_memory=memory)
            assert model.model.model_lowvram
        generator, inner = torch.Generator().manual_seed(5), model.model.diffusion_model
        sigma = torch.tensor([0.6])
        if hasattr(inner, "llm_adapter"):
            latent, states = (
                torch.randn(1, 16, 1, 8, 8, generator=generator),
                torch.randn(1, 6, 1024, generator=generator),
            )
            output = model.model.apply_model(
                latent, sigma, c_crossattn=states, t5xxl_ids=torch.tensor([[5, 60, 700, 1]])
            )
        else:
            latent, states = torch.randn(1, 16, 8, 8, generator=generator), torch.randn(1, 6, 2560, generator=generator)
            output = model.model.apply_model(
                latent,
                sigma,
                c_crossattn=states,
                num_tokens=6,
                transformer_options=model.model_options["transformer_options"].copy(),
            )
        if memory is not None:
            model.unpatch_model(model.offload_device)
        assert output.isfinite().all()
        return output - latent

    def weights(self, patcher):
        """What the host computes with, once it has applied the patches."""
        self.management.load_models_gpu([patcher], force_patch_weights=True)
        found = {name.removeprefix("diffusion_model."): weight for name, weight in patcher.model.named_parameters()}
        return {name: (w.dequantize() if hasattr(w, "_qdata") else w).float().clone() for name, w in found.items()}

    def encode(self, clip, text="a (red:1.3) fox"):
        return self.stock("CLIPTextEncode", clip=clip, text=text)[0]

    def free(self):
        self.management.unload_all_models()
        gc.collect()
