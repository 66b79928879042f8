"""What LoRAs cost at each sampling step, ours beside the stock nodes', on Anima blocks of the real width."""

import statistics
import time
from dataclasses import dataclass
from functools import partial

import torch

from support.random_models import BY_NAME, main_layers, random_lora, random_model, write
from support.regions import Scene

LORAS, RANK, PIXELS, TOKENS = 5, 32, 512, 512
NO_LORA, STOCK, OURS = "no LoRA", "stock LoRA nodes", "Apply LoRAs"
RANGED = "with ranges"
MOST_NOISE = 0.05


@dataclass
class Cost:
    first_seconds: float
    """From the start of sampling to the end of the first step."""
    step_seconds: float
    gpu_bytes: int
    ratio: float = 1.0
    """A step's time against that of a step with no LoRA in the same round: the mean of the rounds."""
    noise: float = 0.0
    """Twice the standard error of that mean."""
    spread: tuple[float, float] = (1.0, 1.0)
    """The lowest and the highest ratio of any round."""
    rounds: int = 1


def write_models(models, depth):
    sizes = {**BY_NAME["anima"].published[0], "depth": depth, "adapter_depth": 1}
    write(models / "diffusion_models/wide.safetensors", random_model("anima", **sizes))
    for seed in range(LORAS):
        lora = random_lora(main_layers("anima", **sizes), rank=RANK, size=0.02, seed=seed)
        write(models / f"loras/wide_{seed}.safetensors", lora)


def _gpu_bytes():
    """All that is in use on the GPU, by any program: dynamic VRAM is outside torch's own count."""
    if not torch.cuda.is_available():
        return 0
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    return total - free


def _time(host, sample):
    host.management.unload_all_models()
    host.management.soft_empty_cache()
    used, moments = [_gpu_bytes()], [time.perf_counter()]

    def on_step(*arguments):
        used.append(_gpu_bytes())
        moments.append(time.perf_counter())

    sample(on_step=on_step)
    first, *later = (after - before for before, after in zip(moments, moments[1:], strict=False))  # noqa: RUF007
    return Cost(first, statistics.median(later), max(used) - used[0])


def _summary(runs, label):
    costs = [run[label] for run in runs]
    ratios = [run[label].step_seconds / run[NO_LORA].step_seconds for run in runs]
    medians = (
        statistics.median(getattr(cost, name) for cost in costs)
        for name in ("first_seconds", "step_seconds", "gpu_bytes")
    )
    noise = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
    return Cost(*medians, statistics.mean(ratios), noise, (min(ratios), max(ratios)), len(runs))


def in_turns(host, samplers, *, rounds, most_rounds):
    """Time each sampler in each round, so that a slow moment slows them all. It goes on until the noise is low."""
    runs = []
    while True:
        runs.append({label: _time(host, sample) for label, sample in samplers.items()})
        if len(runs) >= rounds:
            costs = {label: _summary(runs, label) for label in samplers}
            if len(runs) >= most_rounds or all(cost.noise < MOST_NOISE for cost in costs.values()):
                return costs


def measure(host, precision, *, steps, rounds, most_rounds=0):
    base = stock = host.model("wide.safetensors", precision)
    stack = ranged = None
    for name in (f"wide_{seed}.safetensors" for seed in range(LORAS)):
        stack = host.stack(name, 0.7, lora_stack=stack)
        ranged = host.stack(name, 0.7, end=0.99, lora_stack=ranged)  # which every step falls inside
        stock = host.stock("LoraLoaderModelOnly", model=stock, lora_name=name, strength_model=0.7)
    models = {NO_LORA: base, STOCK: stock, OURS: host.ours("ApplyLoras", model=base, lora_stack=stack)[0]}
    models[RANGED] = host.ours("ApplyLoras", model=base, lora_stack=ranged)[0]
    sample = partial(host.sample, steps=steps, size=PIXELS, tokens=TOKENS)
    samplers = {label: partial(sample, model) for label, model in models.items()}
    return in_turns(host, samplers, rounds=rounds, most_rounds=most_rounds)


TWO_HALVES, AND_AN_EMPTY_ONE, HOOKS = "two regions", "and an empty one", "stock hooks"


def measure_regions(host, precision, *, steps, rounds, most_rounds=0):
    """Two halves with five LoRAs each. The stock hooks run only on an unquantised model."""
    scene = Scene(host, host.model("wide.safetensors", precision), PIXELS, tokens=TOKENS, steps=steps, cfg=1.0)
    rows = [{"name": f"wide_{seed}.safetensors", "strength": 0.7} for seed in range(LORAS)]
    halves = scene.region(scene.region(scene.plain, "left half", *rows), "right half", *reversed(rows))
    graphs = {NO_LORA: scene.plain, TWO_HALVES: halves}
    graphs[AND_AN_EMPTY_ONE] = scene.region(halves, torch.zeros(1, 8, 8), *rows)
    if precision == "keep":
        graphs[HOOKS] = scene.with_hooks({"left half": rows, "right half": rows[::-1]})
    runs = {label: partial(scene.sample, graph) for label, graph in graphs.items()}
    return in_turns(host, runs, rounds=rounds, most_rounds=most_rounds)
