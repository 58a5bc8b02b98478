"""`convert --text-only` gives a stock causal language model that computes what its wrapper does."""

import json

import pytest
import torch

import judge
from harness.llama import read_config
from harness.program import codes
from newer_families import WRAPPERS, random_model, saved
from test_configs import rewritten


def assert_extracts(tonsor, source, out):
    tonsor("convert", source, out, "--text-only")
    alone = judge.load(out, "AutoModelForCausalLM")
    assert [type(alone).__name__] == read_config(out)["architectures"]
    assert not any("vis" in name or "language_model" in name for name in judge.weights(out))
    assert "mrope" not in str(alone.config) or "qwen3_5" in alone.config.model_type
    torch.testing.assert_close(judge.logits_of(alone), judge.logits(source), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("name", WRAPPERS)
def test_each_wrapper(tonsor, tmp_path, name):
    assert_extracts(tonsor, saved(tmp_path / "in", name), tmp_path / "out")


@pytest.mark.parametrize("name", ["gemma3", "qwen2_5_vl"])
def test_as_transformers_holds_it(tonsor, tmp_path, name):
    random_model(name).save_pretrained(tmp_path / "in", save_original_format=False)
    assert "model.language_model.norm.weight" in judge.weights(tmp_path / "in")
    assert_extracts(tonsor, tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_defaults_that_the_other_family_lacks(tonsor, tmp_path, name):
    text = read_config(source := saved(tmp_path / "in", name))["text_config"]
    del text["rms_norm_eps"], text["rope_parameters"]["rope_theta"]
    assert_extracts(tonsor, rewritten(source, text_config=text), tmp_path / "out")


def test_the_files_and_the_quantiser_follow(tonsor, tmp_path):
    source, packed, out = saved(tmp_path / "in", "llava"), tmp_path / "fp8", tmp_path / "out"
    (source / "preprocessor_config.json").write_text("{}")
    (source / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    tonsor("convert", source, packed, "--dtype", "fp8")
    spared = ["vision_tower", "language_model.lm_head", "model.language_model.layers.1.mlp.up_proj"]
    spared += [r"re:language_model\.model\.layers\.2\..*", "re:.*embed_tokens"]
    settings = read_config(packed)["quantization_config"] | {"modules_to_not_convert": spared}
    tonsor("convert", rewritten(packed, quantization_config=settings), out, "--text-only")
    assert read_config(out)["quantization_config"]["modules_to_not_convert"] == [
        "lm_head",
        "model.layers.1.mlp.up_proj",
        r"re:model\.layers\.2\..*",
        "re:.*embed_tokens",
    ]
    name = "model.layers.0.mlp.up_proj.weight"
    found, wanted = judge.weights(out), judge.weights(packed)
    for part in (name, name + "_scale"):
        judge.assert_same_bits({0: found[part]}, {0: wanted["language_model." + part]})
    assert (out / "chat_template.jinja").read_text() == "{{ messages }}"
    assert not list(out.glob("*processor*"))


def test_a_decoder_that_was_trained_without_its_towers(tonsor, tmp_path):
    tonsor("convert", base := saved(tmp_path / "in", "gemma3"), tmp_path / "alone", "--text-only")
    torch.save(judge.weights(tmp_path / "alone"), state := tmp_path / "state.pt")
    report = tonsor.json("convert", state, tmp_path / "out", "--like", base, "--text-only")
    assert "assumed" in codes(report, "warning")
    torch.testing.assert_close(judge.logits(tmp_path / "out"), judge.logits(base))


def test_a_model_that_is_no_wrapper(tonsor, tmp_path):
    source = saved(tmp_path / "in", "olmo2")
    report = tonsor.json("convert", source, tmp_path / "out", "--text-only")
    assert codes(report, "warning") == ["no-change"]
    rewritten(source, model_type="unheard_of")
    tonsor.refuses("convert", source, tmp_path / "none", "--text-only", code="unsupported")
