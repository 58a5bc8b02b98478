"""What --like and --set supply, change and refuse."""

import json

import pytest

from harness.doctor import finding
from harness.llama import Llama, read_config
from harness.program import codes, findings
from harness.tensors import Tensor
from harness.torchfile import write_torch


def test_a_like_model_without_a_table_must_fit(tonsor, llama, tmp_path):
    weights, out = write_torch(tmp_path / "weights.pt", llama.tensors), tmp_path / "out"
    config = llama.config | {"model_type": "olmo", "architectures": ["OlmoForCausalLM"]}
    like = tmp_path / "like.json"
    like.write_text(json.dumps(config | {"num_hidden_layers": 2}))
    tonsor.refuses("convert", weights, out, "--like", like, says="num_hidden_layers")
    like.write_text(json.dumps(config))
    tonsor("convert", weights, out, "--like", like)
    assert read_config(out) == config


def test_a_like_model_must_know_every_tensor_of_the_family(tonsor, llama, folder, tmp_path):
    norms = {
        f"model.layers.{layer}.self_attn.{part}_norm.weight": Tensor.of(range(8))
        for layer in range(3)
        for part in "qk"
    }
    weights = write_torch(tmp_path / "qwen3.pt", llama.tensors | norms)
    tonsor.refuses("convert", weights, tmp_path / "out", "--like", folder, says=["q_norm", "qwen3"])


def test_a_head_that_the_like_model_lacks_is_warned_of(tonsor, llama, folder, tmp_path):
    score = {"score.weight": Tensor.of(range(48))}
    weights = write_torch(tmp_path / "reward.pt", llama.tensors | score)
    [warning] = findings(tonsor.json("inspect", weights, "--like", folder), "warning")
    assert "score.weight" in warning["message"]


def test_an_unused_like_model_is_mentioned(tonsor, llama, folder, tmp_path):
    other = Llama(rms_norm_eps=0.25).save(tmp_path / "other")
    tonsor("convert", folder, tmp_path / "c.pt", "--to", "composer")
    for source in (folder, tmp_path / "c.pt"):
        report = tonsor.json("inspect", source, "--like", other)
        assert report["config"]["rms_norm_eps"] == llama.config["rms_norm_eps"]
        finding(report, "note", "skipped", f"not used for {source},")


def test_a_scaling_factor_does_not_pin_the_old_base(tonsor, tmp_path):
    llama = Llama(rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0})
    del llama.config["rope_theta"]
    source, out = llama.save(tmp_path / "llama"), tmp_path / "out"
    tonsor("convert", source, out, "rope_scaling.factor=4.0", "rope_theta=700.0")
    assert read_config(out)["rope_scaling"] == {"rope_type": "linear", "factor": 4.0}
    assert read_config(out)["rope_theta"] == 700


def test_a_word_is_not_a_flag(tonsor, folder):
    tonsor.refuses("inspect", folder, "tie_word_embeddings=no", says="tie_word_embeddings")


def test_a_mistyped_model_type(tonsor, folder):
    assert codes(tonsor.json("inspect", folder, "model_type=lama"), "warning") == ["unknown-key"]


LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}
LISTED = {"model_type": "mistral", "head_dim": 8, "layer_types": ["full_attention"] * 3}
NESTED = {"model_type": "llava_next", "text_config": {"model_type": "llama", "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("config", "setting", "why"),
    [
        ({}, "rope_scaling.factor=4", "rope_type"),
        ({}, "rope_parameters.factor=4", "rope_type"),
        ({}, 'rope_scaling={"factor": 4}', "rope_type"),
        ({}, 'rope_parameters={"factor": 4}', "rope_type"),
        ({}, "rope_parameters.sliding_attention.factor=4", "rope_type"),
        ({"model_type": "olmo"}, "rope_scaling.factor=4", "rope_type"),
        (LINEAR, "rope_scaling.beta_fast=4", "linear scaling has no such field"),
        ({}, "sliding_window=16", "a llama model does not read it"),
        ({"model_type": "mistral"}, "attention_bias=true", "a mistral model does not read it"),
        (LISTED, "sliding_window=16", "layer_types"),
        (NESTED, "rope_theta=500", "text_config.rope_theta"),
        (NESTED, "text_config.rope_scaling.factor=4", "rope_type"),
    ],
)
def test_a_setting_without_effect_says_why(tonsor, tmp_path, config, setting, why):
    source = Llama(**config).save(tmp_path / "source")
    if config is NESTED:
        (source / "config.json").write_text(json.dumps(config))
    finding(tonsor.json("inspect", source, setting), "warning", "no-change", why)


def test_the_older_key_for_the_dtype_is_outranked(tonsor, folder):
    report = tonsor.json("inspect", folder, "dtype=float32", "torch_dtype=bfloat16")
    finding(report, "warning", "no-change", "dtype outranks")


def test_a_value_that_is_there_already(tonsor, folder):
    report = tonsor.json("inspect", folder, "rope_theta=1e4", "rms_norm_eps=0.5")
    assert "eps" not in finding(report, "note", "no-change", "rope_theta")["message"]


def test_a_scaling_is_set_in_any_order(tonsor, folder, tmp_path):
    settings = ["rope_scaling.factor=2.0", "rope_scaling.type=linear"]
    assert codes(tonsor.json("convert", folder, tmp_path / "out", *settings), "warning") == []
    assert read_config(tmp_path / "out")["rope_scaling"] == LINEAR["rope_scaling"]


def test_a_setting_reaches_the_newer_keys_of_any_family(tonsor, tmp_path):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 2]}
    source = Llama(model_type="qwen2_vl", rope_parameters=rope).save(tmp_path / "source")
    tonsor("convert", source, tmp_path / "out", "rope_theta=500.0")
    assert read_config(tmp_path / "out")["rope_parameters"] == rope | {"rope_theta": 500.0}


def test_a_lone_safetensors_file_keeps_no_setting(tonsor, folder, tmp_path):
    report = tonsor.json("convert", folder, tmp_path / "out.safetensors", "rope_theta=500")
    finding(report, "warning", "no-change", "holds no config")


def test_a_setting_reaches_any_depth(tonsor, tmp_path):
    source = Llama(model_type="novel", a={"b": {"c": 1, "d": 2}}).save(tmp_path / "source")
    assert tonsor.json("inspect", source, "a.b.c=3")["config"]["a"] == {"b": {"c": 3, "d": 2}}
