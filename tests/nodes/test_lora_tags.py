"""Tags in a prompt, and the tags and hashes that credit a stack."""

import ast
import hashlib
import re

import pytest
from environment import ROOT
from support.prompts import node
from support.random_models import main_layers, random_lora, write
from workflows import lora_rows

from weightloom import WeightloomError
from weightloom.loaders.files import hashes
from weightloom.loaders.host.catalog.lora_tags import without_tags

LORA = random_lora(main_layers("anima"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a fox, <lora:a:1>, in snow", "a fox, in snow"),
        ("<lora:a> <LORA:b:1>, a fox <lora:c:1:0> asleep, <lyco:d:1>", "a fox asleep"),
        ("a fox,\n<lora:a:1>, (red <lora:b:1>)", "a fox,\n(red)"),
        ("a<lora:a:1>fox", "a fox"),
        (" no tags ,, <b> 1<2, ", " no tags ,, <b> 1<2, "),
    ],
)
def test_a_prompt_loses_its_tags_and_nothing_else(text, expected):
    assert without_tags(text) == expected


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
        ("<lora:anima_smal:1>", r"No LoRA is called 'anima_smal'\. The nearest are anima_small\.safetensors"),
        ("<lora:../vae/wan:1>", "No LoRA is called"),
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
        return {entry.read_text() for entry in (hashes.cache_folder() / "hashes").glob("*")}

    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert output(1) == "first" and digest not in remembered()
    assert output(4) == f"wild card:{digest[:10]}:1" and digest in remembered()
    write(path, LORA, metadata={"trigger": "second"})
    assert output(1) == "second"


def test_no_message_that_a_node_can_give_names_a_flag(host):
    from weightloom.nodes.common import without_flags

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
        texts = [one.value for one in ast.walk(tree) if isinstance(one, ast.Constant) and one not in docstrings]
        if path.stem not in only_commands:
            found += [
                text
                for text in texts
                if re.search(r" --[a-z]|[ `]weightloom [a-z]", without_flags(str(text)).replace("(", " "))
            ]
    assert found == [" already exists. Choose another name, or use --force to replace it."]  # a node takes another name

    with pytest.raises(WeightloomError, match=r"use the LoRAs node for it\.$"):
        host.model(host.put("diffusion_models", "a lora", LORA))
    host.save("SaveLora", lora_stack=host.stack("anima.safetensors"), rank=0)
    assert "--" not in host.report["text"]


def test_a_lora_with_diffs_and_no_alpha_says_its_scale_once(host):
    tensors = {name: tensor for name, tensor in LORA.items() if not name.endswith("alpha")}
    norm = host.model("anima.safetensors").model.diffusion_model.t_embedding_norm.weight
    name = host.put("loras", "diffs", tensors | {"diffusion_model.t_embedding_norm.diff": norm * 0.01})
    host.model("anima.safetensors", lora_stack=host.stack(name))
    assert host.report["text"].count("so scale 1") == 1
