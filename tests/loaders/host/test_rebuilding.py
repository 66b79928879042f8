"""Whatever a node saves from our own steps, `rebuild` makes again, byte for byte."""

import random

import pytest
import torch
from support.foreign_models import block_weights, foreign_tensors
from support.gpu_graphs import adapters_for
from support.random_models import main_layers, random_lora, random_model

import weightloom
from weightloom import WeightloomError

SIZES = {"depth": 1, "adapter_depth": 1}
LAYERS = dict(list(main_layers("anima", **SIZES).items())[:6])
ADAPTERS = ("LoRA", "DoRA by rows", "LoKr", "OFT")


def assert_rebuilds(host, path, tmp_path):
    report = weightloom.rebuild(path, again := tmp_path / path.name, search=[host.base / "models"])
    assert again.read_bytes() == path.read_bytes(), report.warnings


def lora_of(adapter, layers, seed):
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name in layers:
        for role, tensor in adapters_for(*LAYERS[name], generator)[adapter].items():
            tensors[name.removesuffix("weight") + role] = tensor
    return tensors


class RandomGraph:
    """A few of our nodes, wired at random."""

    def __init__(self, host, seed):
        self.host, self.random, self.lora_count = host, random.Random(seed), 0
        self.files = [host.put("diffusion_models", f"m{at}", random_model("anima", seed=at, **SIZES)) for at in (0, 1)]

    def stack(self):
        stack = []
        for _ in range(self.random.randint(1, 3)):
            self.lora_count += 1
            tensors = lora_of(self.random.choice(ADAPTERS), self.random.sample(list(LAYERS), 3), self.lora_count)
            name = self.host.put("loras", f"l{self.lora_count}", tensors)
            stack += self.host.stack(
                name, self.random.choice([1.0, 0.6]), block_weights=self.random.choice(["", "0=0.5"])
            )
        return stack

    def model(self, steps):
        host, choose = self.host, self.random.choice
        if steps == 0:
            stack = self.stack() if self.random.random() < 0.3 else None
            return host.model(choose(self.files), choose(["keep", "fp8_scaled", "int8"]), lora_stack=stack)
        model = self.model(steps - 1)
        step = choose(["apply", "apply", "merge", "merge many", "sample"])
        if step == "apply":
            on_quantised = choose(["keep_beside", "merge"])
            return host.ours("ApplyLoras", model=model, lora_stack=self.stack(), on_quantised=on_quantised)[0]
        if step == "merge":
            return host.ours("Merge", model_a=model, model_b=self.model(0), method="blend", ratio=0.3)
        if step == "merge many":
            models = {"model0": model, "model1": self.model(0)}
            method = choose(["ties", "dare"])
            return host.ours("MergeMany", models=models, base_model=self.model(0), method=method, weights="2, 1")
        host.management.load_models_gpu([model])
        return model

    def save(self):
        host, choose = self.host, self.random.choice
        model = self.model(self.random.randint(1, 4))
        lora_format = choose([{"rank": 2}, {"rank": 0, "max_size_mb": 0.02}]) | {"names": choose(["comfyui", "kohya"])}
        kind = choose(["model", "model", "extract", "stack"])
        if kind == "extract":
            return host.save("ExtractLora", model=self.model(0), base_model=model, **lora_format)[0]
        if kind == "stack":
            return host.save("SaveLora", lora_stack=self.stack(), base_model=model, **lora_format)[0]
        card = choose([None, host.ours("ModelCard", title="Mine", trigger_phrase="word")])
        return host.save(model=model, precision=choose(["keep", "bf16", "fp8_scaled", "q8_0"]), card=card)[0]


@pytest.mark.parametrize("seed", range(16))
def test_a_random_graphs_file_is_rebuilt(seed, host, tmp_path):
    assert_rebuilds(host, RandomGraph(host, seed).save(), tmp_path)


@pytest.mark.parametrize("precision", ["keep", "fp8_scaled"])
def test_loras_are_recorded_in_the_order_that_they_were_applied(precision, host, tmp_path):
    first_layer, *_, last_layer = LAYERS
    plain = host.put("loras", "plain", lora_of("LoRA", [last_layer], 1))
    dora = host.put("loras", "dora", lora_of("DoRA by rows", [first_layer, last_layer], 2))
    model = host.model(host.put("diffusion_models", "m", random_model("anima", **SIZES)), precision)
    for name, on_quantised in ((plain, "keep_beside"), (dora, "merge")):
        model, _ = host.ours("ApplyLoras", model=model, lora_stack=host.stack(name), on_quantised=on_quantised)
    path, _ = host.save(model=model, precision="fp32")
    recorded = [lora["source"] for lora in weightloom.inspect(path).recipe["model"]["loras"]]
    assert recorded == ["plain.safetensors", "dora.safetensors"]
    assert_rebuilds(host, path, tmp_path)


def test_a_lora_that_only_the_host_can_place_is_refused_for_that_reason(host, tmp_path):
    tensors = foreign_tensors("flux")
    model = host.stock_model(host.put("diffusion_models", "flux", tensors))
    native = host.put("loras", "native", random_lora(block_weights(tensors)))
    applied, _ = host.ours("ApplyLoras", model=model, lora_stack=host.stack(native))
    assert_rebuilds(host, host.save(model=applied)[0], tmp_path)

    renamed = random_lora({"transformer_blocks.0.attn.to_k": (128, 128)}, "lora_transformer")
    applied, _ = host.ours("ApplyLoras", model=model, lora_stack=host.stack(host.put("loras", "renamed", renamed)))
    with pytest.raises(WeightloomError, match=r"renamed\.safetensors, whose layers have names that only ComfyUI"):
        assert_rebuilds(host, host.save(model=applied)[0], tmp_path)
