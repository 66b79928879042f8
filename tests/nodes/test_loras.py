"""The LoRAs node with no browser, what reports say of a stack, and the routes that the panels use."""

import json
import os
import re
import time
import urllib.error
import urllib.request
from urllib.parse import urlencode

import pytest
import torch
from comfy_server import PromptError
from support.files import hub_repository, metadata_of
from support.prompts import SAVE, loader, node
from support.random_models import main_layers, random_lora, write
from workflows import lora_rows

import weightloom
from weightloom import WeightloomError
from weightloom.loaders.families.blocks import as_bars
from weightloom.loaders.host.catalog import dropdowns

ANIMA = random_lora(main_layers("anima"))


def apply(host, stack):
    return host.ours("ApplyLoras", model=host.model("anima.safetensors"), lora_stack=stack)[0]


def test_rows_give_what_a_chain_of_stack_nodes_gives(host):
    rows = [
        {"name": "anima.safetensors", "strength": 0.7, "strength_clip": 0.2, "block_weights": "0=0.5"},
        {"name": "not here.safetensors", "on": False, "block_weights": "unfinished"},
        {"name": "anima_small.safetensors", "strength": "-2", "trigger_words": "faint, loomy"},
    ]
    first = host.stack("anima_small.safetensors", 3)
    stack, words, *_ = host.ours(
        "Loras", loras="\ufeff" + json.dumps(rows, indent=2).replace("\n", "\r\n"), lora_stack=first
    )
    assert (words, host.report["summary"]) == ("loomy, faint", "2 of 3 LoRAs on")
    assert stack == [
        ("anima_small.safetensors", 3, 3),
        ("anima.safetensors", 0.7, 0.2),
        ("anima_small.safetensors", -2, -2),
    ]
    chain = host.stack("anima.safetensors", 0.7, block_weights="0=0.5", lora_stack=first)
    chain = host.stack("anima_small.safetensors", -2, lora_stack=chain)
    assert torch.equal(host.sample(apply(host, stack)), host.sample(apply(host, chain)))
    assert host.ours("Loras", loras=" ") == ([], "", "", "", "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"name": "a"', "cannot be read"),
        ('{"name": "a"}', "not a JSON list"),
        ("[" * 100_000, "nested deeper"),
        ('["a"]', "Row 1 of the LoRAs is not an object"),
        ('[{"strength": 1}]', "has no name"),
        ('[{"name": "a"}, {"name": "a", "strenght": 1}]', "Row 2 .* 'strenght', which means nothing"),
        ('[{"name": "a", "on": "false"}]', "'false' for on. Use true or false"),
        ('[{"name": "a", "strength": NaN}]', "for strength. Use a number"),
        ('[{"name": "a", "depth": 2.5}]', "for depth"),
        ('[{"name": "a", "block_weights": "0-9"}]', "block weights of a, '0-9', should look like"),
        (lora_rows("../vae/wan.safetensors"), "is not in models/loras"),
        (lora_rows(*["a"] * 401), "over the limit of 400"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_rows_are_refused_when_queueing(text, message, host):
    assert re.search(message, host.nodes["Loras"].validate_inputs(text))


@pytest.mark.parametrize(
    ("ending", "content", "words"),
    [
        (".json", '\ufeff{"activation text": "from a1111, "}', "from a1111"),
        (".metadata.json", '{"civitai": {"trainedWords": ["one,", "two"]}}', "one, two"),
        (".metadata.json", '{"civitai": null}', "own"),
        (".civitai.info", '{"trainedWords": ["helper", 5]}', "helper"),
        (".civitai.info", "<html>", "own"),
        (".cm-info.json", '{"TrainedWords": ["matrix", "words"]}', "matrix, words"),
    ],
)
def test_trigger_words_come_from_the_notes_beside_a_lora(ending, content, words, host):
    loras = lora_rows(host.put("loras", "v1.5", ANIMA, metadata={"trigger": "own"}))
    before = host.nodes["Loras"].fingerprint_inputs(loras=loras)
    (host.base / f"models/loras/scratch/v1.5{ending}").write_text(content, "utf-8")
    assert host.ours("Loras", loras=loras)[1] == words
    assert bool(host.report["warnings"]) == (content == "<html>")
    assert host.nodes["Loras"].fingerprint_inputs(loras=loras) != before


@pytest.mark.parametrize(
    ("row", "words"),
    [({}, "sidecar"), ({"trigger_words": "typed"}, "typed"), ({"trigger_words": ""}, ""), ({"strength": 0}, "")],
    ids=str,
)
def test_the_same_trigger_words_reach_the_prompt_a_saved_lora_and_a_saved_model(row, words, host):
    name = host.put("loras", "worded", ANIMA, metadata={"activation_text": "own"})
    (host.base / "models/loras/scratch/worded.json").write_text('{"activation text": "sidecar"}')
    assert weightloom.inspect(host.base / "models/loras" / name).lora["trigger_words"] == "sidecar"
    stack, for_prompt, *_ = host.ours(
        "Loras", loras=json.dumps([{"name": name, **row}, {"name": "anima_small.safetensors"}])
    )
    applied, _ = host.ours("ApplyLoras", model=host.model("anima.safetensors"), lora_stack=stack)
    saved = [
        host.save(model=applied),
        host.save(model=host.model("anima.safetensors", lora_stack=stack)),
        host.save("SaveLora", lora_stack=stack, rank=0),
        host.save("SaveLora", lora_stack=stack[:1] if row != {"strength": 0} else stack, rank=0),
    ]
    assert for_prompt == words
    for path, _ in saved:
        header = metadata_of(path)
        assert (header.get("modelspec.trigger_phrase", ""), "activation_text" in header) == (words, False)


def test_training_tags_are_not_put_into_the_prompt(host):
    name = host.put("loras", "tagged", ANIMA, metadata={"ss_tag_frequency": '{"set": {"1girl": 9}}'})
    assert host.ours("Loras", loras=lora_rows(name))[1] == ""


def test_loras_of_one_name_are_reported_apart(host):
    names = [host.put("loras", f"{folder}/style", ANIMA) for folder in ("old", "new", "new")]
    apply(host, host.ours("Loras", loras=lora_rows(*names))[0])
    assert host.report["summary"] == "3 LoRAs applied"
    labels = ["old/style.safetensors", "new/style.safetensors", "new/style.safetensors (use 2)"]
    assert [chart["title"] for chart in host.report["charts"]] == [f"Change from {label}" for label in labels]


def test_block_weights_and_a_strength_of_zero_are_reported(host):
    nothing = host.stack("anima.safetensors", 0)
    assert host.report["summary"].endswith("strength 0, so it does nothing")
    apply(host, host.stack("anima_small.safetensors", block_weights="0=0", lora_stack=nothing))
    for phrase in (
        "anima.safetensors has strength 0",
        "20 of 20 layers",
        "block weights 0=0, which set 10 layers to 0",
    ):
        assert phrase in host.report["text"]
    (chart,) = host.report["charts"]
    assert (chart["blocks"], [change > 0 for change in chart["change"]]) == (["0", "1"], [False, True])


def test_a_new_strength_reads_only_that_lora_again_and_a_changed_file_is_noticed(host, monkeypatch):
    from weightloom.loaders.host.lora import lora_cache

    model, name = host.model("anima.safetensors"), host.put("loras", "changing", ANIMA)
    read, read_factors = [], lora_cache.read_factors
    monkeypatch.setattr(lora_cache, "read_factors", lambda update: read.append(update.source) or read_factors(update))

    def applied(strength, to=model):
        read.clear()
        stack = host.stack("anima_small.safetensors", strength, lora_stack=host.stack(name))
        return host.ours("ApplyLoras", model=to, lora_stack=stack)[0], host.report, set(read)

    applied(1)
    again, report, files = applied(2)
    fresh, fresh_report, _ = applied(2, host.model("anima.safetensors"))
    assert (files, report) == ({"anima_small.safetensors"}, fresh_report)
    assert torch.equal(host.sample(again), host.sample(fresh))
    twice = host.save(model=applied(2, again)[0])[0]
    assert len(json.loads(metadata_of(twice)["weightloom.recipe"])["model"]["loras"]) == 4
    host.put("loras", "changing", random_lora(main_layers("anima"), rank=2))
    assert applied(2)[2] == {"changing.safetensors"}


def test_bars_keep_what_they_cannot_draw_in_its_order():
    bars = as_bars("0=9, all=0.5, 1-2=2, cross_attn=0, 7=1, 2-3=4", "weights", 4)
    assert vars(bars) == {
        "values": [None, 2, 4, 4],
        "last": [None, None, 4, 4],
        "unnamed": 0.5,
        "before": ["all=0.5", "1-2=2", "cross_attn=0", "7=1"],
    }
    assert as_bars("1, 0.5, 0", "weights", 3).values == [1, 0.5, 0]


PREFIXES = {
    **dict.fromkeys(["../x", "a/../../../x", "..\\x"], "leads outside"),
    **dict.fromkeys(["/tmp/x", "C:\\x", "C:x", "\\\\pc\\share\\x"], "is a full path"),
    "": "has no name",
    "a?b": r"has a \?, which Windows",
    "%date:hh:mm%": "has a :",
    "a\nb": "line break",
    "a/ /b": "only spaces",
    "models./x": "folder that ends in a dot",
    ".x": "starts with a dot",
    "aux.v2/x": "the name aux, which Windows keeps",
    "é" * 101: "over the limit of 200 bytes",
}


@pytest.mark.parametrize("prefix", PREFIXES, ids=ascii)
def test_each_bad_prefix_has_its_own_reason(prefix, host):
    with pytest.raises(WeightloomError, match=f"filename_prefix .*{PREFIXES[prefix]}") as caught:
        host.save("Convert", file_name="vae/wan.safetensors", filename_prefix=prefix)
    assert host.nodes["SaveLora"].validate_inputs(prefix) == str(caught.value)


def test_a_date_in_a_prefix_is_filled_in_without_a_browser(host):
    now = time.localtime()
    path, _ = host.save("Convert", file_name="vae/wan.safetensors", filename_prefix="scratch/%date:yyyy-MM/d.yy%.")
    assert path.parent.name == time.strftime("%Y-%m", now)
    assert path.name == f"{now.tm_mday}.{now.tm_year % 100}._00001_.safetensors"


def test_a_typo_in_a_merge_stops_the_queue_before_anything_loads(server):
    merge = node("WeightloomMerge", model_a=["a", 0], model_b=["a", 0], method="blend", ratio=0.5, block_ratios="0-9")
    graph = {"a": loader("anima"), "merge": merge, "save": node("WeightloomSaveModel", model=["merge", 0], **SAVE)}
    with pytest.raises(PromptError) as caught:
        server.queue(graph)
    assert list(json.loads(str(caught.value))["node_errors"]) == ["merge"]


def test_a_list_is_made_again_only_when_its_folder_changes(host, monkeypatch):
    import folder_paths

    searched, search = [], folder_paths.recursive_search
    dropdowns.names_on("lora")
    monkeypatch.setattr(folder_paths, "recursive_search", lambda *args: searched.append(args) or search(*args))
    before = dropdowns.names_on("lora")
    assert searched == []
    name = os.path.normpath(host.put("loras", "deep/down/new", ANIMA))
    host.put("loras", ".hidden/new", ANIMA)
    assert dropdowns.names_on("lora") == sorted([*before, name])


def test_previews_come_only_from_the_lora_folders(server):
    def preview(name):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(f"{server.url}/weightloom/preview?{urlencode({'name': name})}") as reply:
                return reply.headers["Content-Type"], reply.read()
        except urllib.error.HTTPError as error:
            return error.code

    loras, cached = server.base / "models/loras/previews", hub_repository(os.environ["HF_HUB_CACHE"], "some/lora")
    for folder in (loras, server.base / "models/other", cached):
        write(folder / "a.safetensors", ANIMA).with_suffix(".webp").write_bytes(b"<script>")
    assert preview("previews\\a.safetensors") == ("image/webp", b"<script>")
    outside = ["../other/a.safetensors", str(server.base / "models/other/a.safetensors"), "hf:some/lora/a.safetensors"]
    if os.name != "nt":  # where links need a privilege
        write(loras / "b.safetensors", ANIMA).with_suffix(".png").symlink_to(server.base / "input/picture.png")
        outside.append("previews/b.safetensors")
    assert {preview(name) for name in [*outside, "anima.safetensors", "previews", ""]} == {404}
