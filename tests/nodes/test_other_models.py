"""Six other models, named both ways, through every job. The stock loaders and nodes judge each result."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from support.files import assert_same, read, relative_error
from support.other_models import OTHERS, know_small_models, load_checkpoint, published, trained_lora, tuned

import weightloom

JOBS = ("convert", "bake", "merge", "extract", "shrink", "save")


@dataclass
class Loaded:
    path: Path
    model: object
    clip: object = None
    vae: object = None


class Case:
    """One model's base and fine-tune. The fine-tune is always as published, so that a job may meet both namings."""

    def __init__(self, host, name, naming, folder):
        self.host, self.name, self.foreign, self.folder = host, name, OTHERS[name], folder
        self.base = self._put("base", published(name))
        self.tuned = self._put("tuned", tuned(published(name)))
        if naming == "comfyui":
            self.base = self._resaved(self.base)
        self.lora = self.put_lora("lora", trained_lora(self.base.model, self.base.clip))

    def _put(self, stem, tensors):
        folder = "checkpoints" if self.name == "sdxl" else "diffusion_models"
        name = self.host.put(folder, stem, tensors, metadata=self.foreign.metadata or None)
        return self.load(self.host.base / "models" / folder / name)

    def _resaved(self, loaded):
        import comfy.sd

        # What the stock savers call. They drop LTX's settings, without which nothing loads a small one.
        path = loaded.path.with_stem("resaved")
        comfy.sd.save_checkpoint(str(path), loaded.model, loaded.clip, loaded.vae, metadata=self.foreign.metadata)
        return self.load(path)

    def put_lora(self, stem, tensors):
        return self.host.base / "models/loras" / self.host.put("loras", stem, tensors)

    def out(self, stem):
        return self.folder / f"{stem}.safetensors"

    def listed(self, path):
        return path.relative_to(self.host.base / "models").as_posix()

    def stack(self, strength=1.0):
        return self.host.stack(self.listed(self.lora).removeprefix("loras/"), strength)

    def load(self, path):
        import comfy.sd

        if self.name == "sdxl":
            return Loaded(path, *load_checkpoint(path))
        return Loaded(path, comfy.sd.load_diffusion_model(str(path)))

    def with_stock_lora(self, path, strength=1.0):
        import comfy.sd

        model, clip = comfy.sd.load_lora_for_models(self.base.model, self.base.clip, read(path), strength, strength)
        return Loaded(path, model, clip)

    def weights(self, loaded):
        weights = self.host.weights(loaded.model)
        if loaded.clip:
            weights |= self.host.weights(loaded.clip.patcher)
            del weights["clip_l.transformer.text_projection.weight"]  # which no SDXL file fills
        return weights

    def saved(self, node, **inputs):
        path, _ = self.host.save(node, **inputs)
        assert self.host.report["summary"].endswith(" · verified"), self.host.report["text"]
        return path

    def saved_live(self, model, clip, **inputs):
        if clip is None:
            return self.saved("SaveModel", model=model, **inputs)
        return self.saved("SaveCheckpoint", model=model, clip=clip, vae=self.base.vae, **inputs)

    def assert_is(self, path, expected):
        found = self.load(path)
        assert type(found.model.model.model_config) is type(self.base.model.model.model_config)
        assert_same(self.weights(found), expected, 1e-5)

    def convert(self):
        weightloom.convert(self.base.path, self.out("fp8"), precision="fp8_scaled")
        in_node = self.saved("Convert", file_name=self.listed(self.base.path), precision="fp8_scaled")
        expected = self.host.sample(self.base.model, foreign=self.foreign)
        for path in (self.out("fp8"), in_node):
            assert any(tensor.dtype == torch.float8_e4m3fn for tensor in read(path).values())
            assert relative_error(self.host.sample(self.load(path).model, foreign=self.foreign), expected) < 0.1

    def bake(self):
        report = weightloom.convert(self.base.path, self.out("baked"), loras=[(self.lora, 0.8)])
        in_node = self.saved("Convert", file_name=self.listed(self.base.path), lora_stack=self.stack(0.8))
        assert report.warnings == self.host.report["warnings"] == []
        expected = self.weights(self.with_stock_lora(self.lora, 0.8))
        for path in (self.out("baked"), in_node):
            assert read(path).keys() == read(self.base.path).keys()
            self.assert_is(path, expected)

    def merge(self):
        stock = self.host.stock("ModelMergeSimple", model1=self.base.model, model2=self.tuned.model, ratio=0.75)
        stock_clip = None
        if self.base.clip:
            stock_clip = self.host.stock("CLIPMergeSimple", clip1=self.base.clip, clip2=self.tuned.clip, ratio=0.75)
        report = weightloom.merge(self.base.path, self.tuned.path, out=self.out("merged"), ratio=0.25)
        merged = self.host.ours("Merge", model_a=self.base.model, model_b=self.tuned.model, method="blend", ratio=0.25)
        assert report.warnings == self.host.report["warnings"] == []
        in_graph = self.saved_live(merged, stock_clip)
        expected = self.weights(Loaded(None, stock, stock_clip))
        for path in (self.out("merged"), in_graph):
            self.assert_is(path, expected)

    def extract(self):
        report = weightloom.extract_lora(self.tuned.path, self.base.path, self.out("extracted"), rank=0)
        clips = {"clip": self.tuned.clip, "base_clip": self.base.clip}
        in_graph = self.saved("ExtractLora", model=self.tuned.model, base_model=self.base.model, rank=0, **clips)
        assert "keeps 100.0%" in report.summary and "keeps 100.0%" in self.host.report["summary"]
        expected = self.weights(self.tuned)
        for path in (self.out("extracted"), in_graph):
            assert_same(self.weights(self.with_stock_lora(path)), expected, 1e-5)

    def shrink(self):
        weightloom.save_lora(self.lora, self.out("shrunk"), rank=2)
        bases = {"base_model": self.base.model, "base_clip": self.base.clip}
        in_graph = self.saved("SaveLora", lora_stack=self.stack(), rank=2, **bases)
        before = self.weights(self.base)
        best = self.weights(self.with_stock_lora(self.lora))
        for name, weight in best.items():
            if not torch.equal(weight, before[name]):
                u, s, v = torch.svd_lowrank(weight - before[name], q=4)
                best[name] = before[name] + u[:, :2] * s[:2] @ v[:, :2].T
        for path in (self.out("shrunk"), in_graph):
            assert_same(self.weights(self.with_stock_lora(path)), best, 1e-3)

    def save(self):
        model, clip = self.host.ours("ApplyLoras", model=self.base.model, clip=self.base.clip, lora_stack=self.stack())
        path = self.saved_live(model, clip)
        assert self.host.report["warnings"] == []
        assert not re.search(r"\d tensors? \(", self.host.report["text"])  # nothing is left out
        self.assert_is(path, self.weights(self.with_stock_lora(self.lora)))
        if clip:
            assert read(path).keys() == published(self.name).keys()
            assert_same(self.load(path).vae.get_sd(), self.base.vae.get_sd())


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("naming", ["published", "comfyui"])
@pytest.mark.parametrize("name", OTHERS)
def test_the_stock_nodes_get_the_right_model(name, naming, job, host, monkeypatch, tmp_path):
    know_small_models(monkeypatch)
    getattr(Case(host, name, naming, tmp_path), job)()
