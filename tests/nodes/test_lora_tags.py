"""Tags in a prompt, and the tags and hashes that credit a stack."""

import ast
import hashlib
import json
import re

import pytest
import torch
from environment import ROOT
from support.files import read
from support.prompts import SAVE, loader, node, saved_name
from support.random_models import main_layers, random_lora, random_model, write
from workflows import lora_rows

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.cli import run
from weightloom.loaders.files import hashes
from weightloom.loaders.files.cache import cache_folder
from weightloom.loaders.lora import index

LORA = random_lora(main_layers("anima"))


def test_tags_join_the_rows_and_all_that_is_on_is_credited(host, monkeypatch):
    ink = host.put("loras", "Ink, v1.5", LORA, metadata={"trigger": "ink wash"})
    paper = host.put("loras", "deep/paper", random_lora(main_layers("anima"), seed=2))
    inputs = {
        "loras": '[{"name": "anima_small.safetensors", "strength": 0.5}, {"name": "gone.safetensors", "on": false}]',
        "lora_stack": [("z_image.safetensors", 0, 0)],
        "text": "a fox, <lora:ink, V1.5:0.8:0.2>, <lora:deep\\paper.safetensors>",
    }
    stack, words, text, tags, credit = host.ours("Loras", **inputs)
    named = [(name.replace("\\", "/"), *strengths) for name, *strengths in stack[1:]]
    assert named == [("anima_small.safetensors", 0.5, 0.5), (ink, 0.8, 0.2), (paper, 1, 1)]
    assert (words, text) == ("ink wash", "a fox")
    assert tags == "<lora:anima_small:0.5> <lora:Ink, v1.5:0.8:0.2> <lora:paper:1>"
    sums = [hashlib.sha256((host.base / "models/loras" / name).read_bytes()).hexdigest()[:10] for name, *_ in named]
    assert credit == "anima_small:{}:0.5,Ink_ v1.5:{}:0.8,paper:{}:1".format(*sums)

    monkeypatch.setattr(hashes, "sha256_of", None)  # each is hashed once
    assert host.ours("Loras", loras="[]", text=tags)[3:] == (tags, credit)


def test_a_name_that_is_missing_or_ambiguous_lists_the_candidates(host):
    for name in ("one/twin", "two/twin"):
        host.put("loras", name, LORA)
    for text, cause in (
        ("<lora:twin:1>", r"fits several LoRAs: scratch.one.twin\.safetensors.*scratch.two.twin"),
        ("<lora:anima_smal:1>", r"anima_smal is not in models/loras\. The nearest are anima_small\.safetensors"),
        ("<lora:../vae/wan:1>", "is not in models/loras"),
        ("<lora:anima:half>", "cannot be read"),
        ("<lora:anima:1:1:1>", "cannot be read"),
        ("<lora:anima:nan>", "cannot be read"),
    ):
        with pytest.raises(WeightloomError, match=cause):
            host.ours("Loras", loras="[]", text=text)
    assert host.ours("Loras", loras="[]", text="<lora:one/twin>")[3] == "<lora:scratch/one/twin:1>"


def test_the_same_lora_twice_is_warned_of_where_it_is_added(host):
    stack = host.ours("Loras", loras=lora_rows("anima.safetensors"), text="<lora:anima:0>")[0]
    assert host.report["warnings"] == []
    host.stack("anima.safetensors", lora_stack=stack)
    assert host.report["warnings"][0].startswith("anima.safetensors is on twice")


def test_a_file_is_hashed_only_once_that_output_is_used_and_a_replaced_one_is_noticed(server):
    path = write(server.base / "models/loras/wild card.safetensors", LORA, metadata={"trigger": "first"})
    graph = {
        "text": node("PrimitiveString", value="<lora:wild card:1>"),
        "loras": node("WeightloomLoras", loras="[]", text=["text", 0]),
    }

    def output(slot):
        return server.run(graph | {"look": node("PreviewAny", source=["loras", slot])})["look"]["text"][0]

    def remembered():
        return "".join(entry.read_text() for entry in (cache_folder() / "hashes").glob("*"))

    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert output(1) == "first" and digest not in remembered()
    assert output(4) == f"wild card:{digest[:10]}:1" and digest in remembered()
    write(path, LORA, metadata={"trigger": "second"})
    assert output(1) == "second"


def test_no_message_that_a_node_can_give_names_a_flag(host):
    only_commands = {
        "arguments",
        "cli",
        "rebuild",
        "source_finder",
        "comparison",
        "each",
        "repack",
        "verify",
        "from_json",
    }
    found = []
    for path in (ROOT / "loaders").rglob("*.py"):
        tree = ast.parse(path.read_text("utf-8"))
        docstrings = {statement.value for statement in ast.walk(tree) if isinstance(statement, ast.Expr)}
        calls = [one for one in ast.walk(tree) if isinstance(one, ast.Call)]
        hints = {call.args[0] for call in calls if ast.unparse(call.func) == "hint"}
        constants = {one for one in ast.walk(tree) if isinstance(one, ast.Constant)} - docstrings - hints
        if path.stem not in only_commands:
            found += [one.value for one in constants if re.search(r"[ (]--[a-z]|[ `(]weightloom [a-z]", str(one.value))]
    assert found == [" already exists. Choose another name, or use --force to replace it."]  # a node takes another name

    with pytest.raises(WeightloomError, match=r"use the LoRAs node for it\.$"):
        host.model(host.put("diffusion_models", "a lora", LORA))
    host.save("SaveLora", lora_stack=host.stack("anima.safetensors"), rank=0)
    assert "--" not in host.report["text"]


def test_a_files_name_is_shown_whole_though_it_looks_like_a_hint(host):
    name = host.put("diffusion_models", "fox (--no text)", LORA)
    with pytest.raises(WeightloomError, match=r"^fox \(--no text\)\.safetensors is .* LoRAs node for it\.$"):
        host.model(name)
    with pytest.raises(WeightloomError, match=r"LoRAs node \(or --lora\) for it\.$"):
        weightloom.convert(host.base / "models/diffusion_models" / name, host.base / "output/unwritten.safetensors")


def test_a_lora_with_diffs_and_no_alpha_says_its_scale_once(host):
    tensors = {name: tensor for name, tensor in LORA.items() if not name.endswith("alpha")}
    norm = host.model("anima.safetensors").model.diffusion_model.t_embedding_norm.weight
    name = host.put("loras", "diffs", tensors | {"diffusion_model.t_embedding_norm.diff": norm * 0.01})
    host.model("anima.safetensors", lora_stack=host.stack(name))
    assert host.report["text"].count("so scale 1") == 1


OUTFITS = ["mira, (pink, short shirt:1.2),", "mira, (pink, long cape:0.8)", "smile"]


@pytest.fixture(scope="module")
def shared(base):
    """LoRAs as they come from a model site."""
    folder = base / "models/loras/shared"
    toolkit = {"ss_output_name": "ink_v1", "ss_tag_frequency": '{"1_1nkw4sh": {"1nkw4sh": 1}}'}
    write(folder / "Ink Wash Style.safetensors", LORA, metadata=toolkit)
    kohya = {"ss_output_name": "tagged", "ss_tag_frequency": '{"10_private": {"private tag": 20}}'}
    write(folder / "trained.safetensors", LORA, metadata=kohya)
    for name, words in (("outfits", OUTFITS), ("tagged", ["<lora:tagged:1>, ink wash", "sepia"])):
        write(folder / f"{name}.safetensors", LORA)
        (folder / f"{name}.civitai.info").write_text(json.dumps({"trainedWords": words}))
    return folder


@pytest.mark.parametrize(
    ("inputs", "file", "words", "note"),
    [
        ({"text": "<lora:ink_v1:0.8>"}, "Ink Wash Style", "1nkw4sh", "was trained under"),
        ({"text": "<lora:tagged>"}, "tagged", "ink wash, sepia", ""),  # a file's name wins
        ({"text": "<lora:D:\\\\SD\\\\Lora\\\\ trained .safetensors:1>"}, "trained", "", "in another folder"),
        ({"loras": lora_rows("people\\outfits.safetensors")}, "outfits", f"{OUTFITS[0]} smile", "in another folder"),
        ({"loras": lora_rows(" shared\\\\tagged.safetensors ")}, "tagged", "ink wash, sepia", ""),
    ],
)
def test_a_shared_name_finds_its_file_and_its_words(inputs, file, words, note, shared, server):
    graph = {"loras": node("WeightloomLoras", **{"loras": "[]"} | inputs)}
    graph |= {"names": node("OtherApplier", lora_stack=["loras", 0]), "words": node("PreviewAny", source=["loras", 1])}
    outputs = server.run(graph)
    assert [name.replace("\\", "/") for name in outputs["names"]["names"]] == [f"shared/{file}.safetensors"]
    assert outputs["words"]["text"] == [words]
    assert note in outputs["loras"]["text"][0] and ("found" in outputs["loras"]["text"][0]) == ("folder" in note)


def test_headers_are_read_only_for_a_name_that_no_file_has_and_only_once(shared, host, monkeypatch):
    host.ours("Loras", loras="[]", text="<lora:ink_v1>")
    index._entries.cache_clear()  # as after a restart
    monkeypatch.setattr(index, "_read", None)
    with pytest.raises(WeightloomError, match=r"The nearest are shared.Ink Wash Style"):
        host.ours("Loras", loras="[]", text="<lora:wash ink>")
    host.put("loras", "unread", LORA)
    host.ours("Loras", loras="[]", text="<lora:unread>")


def test_the_command_line_reads_the_same_tags(shared, base, tmp_path, capsys):
    model = base / "models/diffusion_models/anima.safetensors"
    start = ["convert", str(model), "--search", str(shared), "-o", str(tmp_path / "a.safetensors"), "--lora"]
    assert run([*start, "a fox, <lora:ink_v1:te=1:unet=0.5:lbw=1,0,2> # <lora:outfits>"]) == 0
    printed = capsys.readouterr().out
    assert "was trained under" in printed and "is in a comment" in printed
    lora = weightloom.Lora(shared / "Ink Wash Style.safetensors", 0.5, block_weights="0=0, 1=2")
    weightloom.convert(model, tmp_path / "b.safetensors", loras=[lora])
    tagged, plain = (read(tmp_path / f"{name}.safetensors") for name in "ab")
    assert all(torch.equal(tagged[name], plain[name]) for name in plain)
    for tag, cause in (("[<lora:ink_v1>:0.5]", "weights cannot hold"), ("<lora:ink_v2>", "is not in")):
        assert run([*start, tag]) == 1 and cause in capsys.readouterr().err


def test_the_first_of_a_longer_lbw_list_is_the_text_encoders(host):
    layer = "layers.0.mlp.up_proj"
    host.put("loras", "both", LORA | random_lora({layer: main_layers("qwen3")[f"{layer}.weight"]}, "lora_te"))
    inputs = {"model": host.model("anima.safetensors")}
    inputs["clip"] = host.ours("Qwen3Loader", encoder_name="qwen3.safetensors", precision="keep")

    def strengths(lbw):
        stack = host.ours("Loras", loras="[]", text=f"<lora:both:0.8:lbw={lbw}>")[0]
        host.ours("ApplyLoras", lora_stack=stack, **inputs)
        return re.findall(r"both.safetensors at ([0-9.]+)", host.report["text"])

    assert (strengths("0.5,1"), strengths("0.5,1,1")) == (["0.8", "0.8"], ["0.8", "0.4"])
    with pytest.raises(WeightloomError, match="12 numbers for the blocks of Stable Diffusion or SDXL"):
        strengths(",".join("1" * 12))


def test_a_schedule_gives_ranges_and_the_tags_output_has_them(host):
    stack, _, text, tags, _ = host.ours("Loras", loras="[]", text="a fox, [<lora:anima:1>:<lora:anima:0.5>:0.4]")
    assert [name.steps[:2] for name, _, _ in stack] == [(0, 0.4), (0.4, 1)]
    assert (text, tags, host.report["warnings"]) == ("a fox", "<lora:anima:1:end=0.4> <lora:anima:0.5:start=0.4>", [])


def test_a_cosmos_lora_is_applied_without_its_input_layer_and_another_misfit_is_refused(server):
    width = len(random_model("anima")["x_embedder.proj.1.weight"])

    def saved(name, tensors):
        write(server.base / f"models/loras/relatives/{name}.safetensors", tensors)
        graph = {"loras": node("WeightloomLoras", loras=lora_rows(f"relatives/{name}.safetensors"))}
        graph["model"] = loader("anima", lora_stack=["loras", 0])
        outputs = server.run(graph | {"save": node("WeightloomSaveModel", model=["model", 0], **SAVE)})
        return read(server.base / "output/diffusion_models" / saved_name(outputs)), outputs["model"]["text"][0]

    cosmos, report = saved("cosmos", LORA | random_lora({"x_embedder.proj.1": (width, 72)}))
    assert "was made for Cosmos" in report and "x_embedder_proj_1" in report
    assert all(torch.equal(cosmos[name], tensor) for name, tensor in saved("plain", LORA)[0].items())
    with pytest.raises(Exception, match="does not fit"):
        saved("other", LORA | random_lora({"x_embedder.proj.1": (width, 132)}))


@pytest.mark.parametrize("family", ["anima", "z_image"])
def test_a_report_names_as_readers_only_those_that_take_this_file(family, host):
    models = {"model": host.model(f"{family}_b.safetensors"), "base_model": host.model(f"{family}.safetensors")}
    host.save("ExtractLora", rank=2, names="diffusers", **models)
    assert "It is read by Weightloom." in host.report["notes"] and "diffusers will refuse it" in host.report["text"]
    host.save("ExtractLora", rank=2, names="diffusers", diffs=False, **models)
    assert "It is read by diffusers" in host.report["text"] and "will refuse" not in host.report["text"]
