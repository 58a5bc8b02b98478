"""Dropping from the newer families and from multimodal models, as transformers judges it."""

import pytest
import safetensors.torch
import torch

import judge
import newer_families
from harness.llama import read_config
from harness.program import codes
from harness.text import write_byte_tokenizer, write_random_text
from judge import skipping
from newer_families import DECODERS, WRAPPERS
from test_configs import rewritten
from test_drop import greedy
from test_engine import agrees  # noqa: F401

NO_LOADER = ("baichuan", "opt", "gemma4")
FEW = ["--samples", 2, "--seq-len", 12, "--no-heal"]


def saved(folder, name, **settings):
    model = newer_families.random_model(name, **settings)
    model.save_pretrained(folder)
    write_byte_tokenizer(folder)
    return model


def assert_computes(folder, model):
    torch.testing.assert_close(judge.logits(folder), judge.logits_of(model), atol=2e-4, rtol=1e-4)


def towers(folder):
    return {k: v for k, v in judge.weights(folder).items() if "vis" in k or "projector" in k}


def leave_lists_out(folder, keys):
    config = read_config(folder)
    if "text_config" not in config:
        return rewritten(folder, keys)
    return rewritten(
        folder, text_config={k: v for k, v in config["text_config"].items() if k not in keys}
    )


# Gemma 4's first two layers lend their keys and values to the rest, so it gets a third.
LENDING = {"num_kv_shared_layers": 2}


def settings_for(name):
    return LENDING if name in ("gemma4", "gemma4_text") else {}


# A decoder that has a wrapper is tried in that, and Baichuan's variants lose parts alike.
REPEATS = ["baichuan-7b", "baichuan-13b", "baichuan2-7b", "deepseek_v2-lite", "ministral3"]
REPEATS += ["qwen3_5_moe_text"]
WRAPPED = ["qwen3_5_text", "gemma4_text", "llama4_text"]


@pytest.mark.parametrize("name", [n for n in DECODERS | WRAPPERS if n not in REPEATS + WRAPPED])
def test_blocks(tonsor, tmp_path, name):
    model = saved(source := tmp_path / "in", name, **settings_for(name))
    tonsor("drop", source, out := tmp_path / "out", "--blocks", "0,3")
    assert_computes(out, skipping(model, blocks=[0, 3]))
    judge.assert_same_bits(towers(out), towers(source))
    assert bool(towers(out)) == (name in WRAPPERS)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gpt_oss", {}),
        ("olmo3", {}),
        ("cohere2", {"sliding_window_pattern": 4}),
        ("qwen2_moe", {}),
        ("qwen3_next", {"full_attention_interval": 3}),
        ("llama4", {}),
    ],
)
def test_kinds_of_layer_that_the_config_leaves_to_be_derived(tonsor, tmp_path, name, keys):
    model = saved(source := tmp_path / "in", name)
    rewritten(leave_lists_out(source, ["layer_types", "no_rope_layers", "moe_layers"]), **keys)
    tonsor("drop", source, tmp_path / "out", "--blocks", "1")
    assert_computes(tmp_path / "out", skipping(model, blocks=[1]))


@pytest.mark.parametrize(
    "name", [n for n in [*DECODERS, "qwen3_5_moe"] if n not in [*REPEATS, "opt-350m"]]
)
def test_sublayers(agrees, tonsor, tmp_path, name):  # noqa: F811
    source, zeroed, compact = tmp_path / "in", tmp_path / "zeroed", tmp_path / "compact"
    model = skipping(saved(source, name, **settings_for(name)), attn=[0, 3], mlp=[2, 3])
    lists = ["--attn", "0,3", "--mlp", "2-3"]
    tonsor("drop", source, zeroed, *lists)
    assert_computes(zeroed, model)
    agrees(zeroed, model, length=12)  # which skips them, as it does to measure a cut
    if name.startswith(NO_LOADER) or name in ("deepseek", *WRAPPERS):
        tonsor.refuses("drop", source, compact, *lists, "--compact", code="cannot-express")
        return

    report = tonsor.json("drop", source, compact, *lists, "--compact")
    small = judge.load(compact)
    biases = sum(b.numel() for k, b in small.named_buffers() if k.endswith("correction_bias"))
    assert small.num_parameters() + biases == report["parameters"] < model.num_parameters()
    assert_computes(compact, model)
    torch.testing.assert_close(greedy(small, True), greedy(model, True), atol=2e-4, rtol=1e-4)
    tonsor("diff", zeroed, compact)


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("gemma4_text", ["--blocks", "1"], "lends its keys"),
        ("gemma4", ["--attn", "0"], "lends its keys"),
        ("gemma4_text-moe", ["--blocks", "3-4"], "must end in a block with full attention"),
        ("gemma4_text", ["--count", "3"], "no 3 that it could do without"),
        ("opt-350m", ["--mlp", "1"], "do_layer_norm_before"),
        ("opt-350m", ["--count", "1", "--target", "attn"], "do_layer_norm_before"),
        ("qwen3_5_text", ["--blocks", "2"], "cannot generate"),
    ],
)
def test_what_a_model_needs_is_refused(tonsor, tmp_path, name, flags, cause):
    saved(tmp_path / "in", name)
    error = tonsor.refuses("drop", tmp_path / "in", tmp_path / "out", *flags, code="impossible")
    assert cause in error["message"]


def test_a_lender_may_go_with_its_borrowers(tonsor, tmp_path):
    model = saved(tmp_path / "in", "gemma4_text")
    tonsor("drop", tmp_path / "in", tmp_path / "out", "--blocks", "0,2")
    assert_computes(tmp_path / "out", skipping(model, blocks=[0, 2]))


@pytest.mark.parametrize(
    ("name", "settings", "flags", "blocks"),
    [
        ("gemma4_text", {}, ["drop", "--count", 2], [2, 3]),
        ("gemma4_text", {}, ["drop", "--count", 2, "--method", "consecutive"], [2, 3]),
        ("gemma4_text", {}, ["drop", "--count", 2, "--method", "loss"], [2, 3]),
        ("gemma4", {}, ["shear", "--layers", 3], [2, 3]),
        ("qwen3_vl", {}, ["drop", "--count", 4], [1, 2, 3, 4]),
        ("qwen3_next", {}, ["drop", "--count", 4, "--method", "iterative"], [0, 1, 3, 4]),
        ("deepseek", {"moe_layer_freq": 2}, ["drop", "--count", 1], [4]),
    ],
)
def test_choices_spare_what_a_model_needs(tonsor, tmp_path, name, settings, flags, blocks):
    model = saved(tmp_path / "in", name, **settings)
    data = ["--data", write_random_text(tmp_path / "text", 900), *FEW]
    report = tonsor.json(flags[0], tmp_path / "in", tmp_path / "out", *flags[1:], *data)
    assert report["dropped"]["blocks"] == blocks
    assert_computes(tmp_path / "out", skipping(model, blocks=blocks))


def test_listing_a_block_that_gets_features_of_an_image(tonsor, tmp_path):
    saved(tmp_path / "in", "qwen3_vl")
    for block, warnings in [(0, ["cannot-express"]), (1, [])]:
        report = tonsor.json("drop", tmp_path / "in", tmp_path / str(block), "--blocks", block)
        assert codes(report, "warning") == warnings


@pytest.mark.parametrize(
    ("name", "stem", "key"),
    [
        ("glm4_moe", "model.layers.5.", "num_nextn_predict_layers"),
        ("qwen3_next", "mtp.layers.0.", "mtp_num_hidden_layers"),
    ],
)
def test_prediction_layers_outlast_a_drop_and_no_other_cut(tonsor, tmp_path, name, stem, key):
    saved(source := tmp_path / "in", name)
    weights = judge.weights(source)
    extra = {k.replace("model.layers.4.", stem): v.clone() for k, v in weights.items()}
    safetensors.torch.save_file(extra | weights, source / "model.safetensors", {"format": "pt"})
    rewritten(source, **{key: 1})
    data = ["--data", write_random_text(tmp_path / "text", 900), *FEW]

    tonsor("shear", source, fewer := tmp_path / "fewer", "--layers", 4, *data)
    assert any(k.startswith(stem.replace("5", "4")) for k in judge.weights(fewer))
    assert read_config(fewer)[key] == 1

    flags = [source, narrow := tmp_path / "narrow", "--ffn", 16, *data]
    forecast, report = tonsor.json("shear", *flags, "--dry-run"), tonsor.json("shear", *flags)
    assert codes(report, "warning").count("left-out") == 1
    assert read_config(narrow)[key] == 0
    stored = sum(v.numel() for v in judge.weights(narrow).values())
    assert forecast["parameters"] == report["parameters"] == stored
    judge.load(narrow)
