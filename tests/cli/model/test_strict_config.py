"""Configs that transformers 5 refuses are diagnosed, and never written."""

import json

import pytest

from harness.doctor import edit_json, finding, healthy
from harness.llama import Llama, read_config
from harness.tensors import Tensor

MENDED = {
    "max_position_embeddings": (2048.0, "2048"),
    "use_cache": (None, "true"),
    "mlp_bias": (0, "false"),
    "rms_norm_eps": (1, "1.0"),
    "eos_token_id": ([2.0, 3], "[2, 3]"),
    "torch_dtype": ("fp32", '"float32"'),
}


def test_a_plain_meaning_is_mended(tonsor, folder, tmp_path):
    settings = [f"{key}={json.dumps(wrong)}" for key, (wrong, _) in MENDED.items()]
    tonsor("convert", folder, tmp_path / "set", *settings)
    edit_json(folder / "config.json", **{key: wrong for key, (wrong, _) in MENDED.items()})
    tonsor("convert", folder, tmp_path / "copy")
    report = tonsor.json("doctor", folder, status=1)
    for key, (_, right) in MENDED.items():
        finding(report, "error", "bad-config", key, "transformers 5")
        for name in ("set", "copy"):
            assert json.dumps(read_config(tmp_path / name)[key]) == right
    healthy(tonsor, tmp_path / "copy")


def test_a_null_use_cache_in_a_family_without_a_table(tonsor, tmp_path):
    source = Llama(model_type="olmo", use_cache=None).save(tmp_path / "source")
    finding(tonsor.json("doctor", source), "warning", "bad-config", "use_cache")
    tonsor("convert", source, tmp_path / "out")
    assert read_config(tmp_path / "out")["use_cache"] is True


@pytest.mark.parametrize(
    ("setting", "code"),
    [("hidden_act=SiLU", "bad-config"), ("pad_token_id=100", "token-out-of-range")],
)
def test_a_value_that_fails_later_is_warned_of(tonsor, folder, tmp_path, setting, code):
    report = tonsor.json("convert", folder, tmp_path / "out", setting)
    finding(report, "warning", code, *setting.split("="))


def test_more_experts_for_a_token_than_there_are(tonsor, llama, tmp_path):
    for name in [name for name in llama.tensors if ".mlp." in name]:
        block, matrix = name.split(".mlp.")
        own = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}[
            matrix.removesuffix(".weight")
        ]
        llama.tensors[f"{block}.block_sparse_moe.experts.0.{own}.weight"] = llama.tensors.pop(name)
        llama.tensors[f"{block}.block_sparse_moe.gate.weight"] = Tensor.of([1] * 48, shape=(1, 48))
    llama.config |= {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
    llama.config |= {"num_local_experts": 1, "num_experts_per_tok": 2}
    source, out = llama.save(tmp_path / "mixtral"), tmp_path / "out"
    tonsor.refuses("convert", source, out, code="bad-config", says="only 1 experts")
    tonsor("convert", source, out, "num_experts_per_tok=1")


def test_a_null_that_means_nothing_is_left_out(tonsor, llama, folder, tmp_path):
    edit_json(folder / "config.json", initializer_range=None, auto_map={"AutoModel": "own.Model"})
    tonsor("convert", folder, tmp_path / "out", "auto_map=null")
    assert read_config(tmp_path / "out") == llama.config


@pytest.mark.parametrize(
    ("setting", "word"),
    [
        ("bos_token_id=[1, 2]", "bos_token_id"),
        ("hidden_act=null", "hidden_act"),
        ("rope_scaling.rope_type=linear", "factor"),
        ('rope_scaling={"rope_type": "llama3", "factor": 8.0}', "low_freq_factor"),
        ('rope_scaling={"rope_type": "ntk", "factor": 8.0}', "ntk"),
        ("rope_scaling=4", "rope_scaling"),
    ],
)
def test_the_rest_is_refused(tonsor, folder, tmp_path, setting, word):
    tonsor.refuses("convert", folder, tmp_path / "out", setting, code="bad-config", says=word)
    assert not (tmp_path / "out").exists()
    finding(tonsor.json("doctor", folder, setting, status=1), "error", "bad-config", word)


def test_heads_must_divide_the_hidden_size(tonsor, tmp_path):
    source = Llama(num_attention_heads=10, head_dim=4).save(tmp_path / "llama")
    finding(tonsor.json("doctor", source, status=1), "error", "bad-config", "10 heads")
    fix = tonsor.refuses("convert", source, tmp_path / "out", code="bad-config")["fix"]
    tonsor("convert", source, tmp_path / "out", *fix.split("pass ")[1].split())
    tonsor("diff", source, tmp_path / "out", "--logits", "--seq-len", 8)


@pytest.mark.parametrize("key", ["rms_norm_eps", "rope_theta", "max_position_embeddings"])
def test_a_null_is_not_zero(tonsor, folder, tmp_path, key):
    edit_json(folder / "config.json", **{key: None})
    tonsor.refuses("convert", folder, tmp_path / "out", "--to", "meta", says=f"--set {key}=N")


def test_a_language_model_inside_another(tonsor, llama, tmp_path):
    text = {"model_type": "gemma3_text", "final_logit_softcapping": 30}
    llama.config = {"model_type": "shieldgemma2", "text_config": text}
    source = llama.save(tmp_path / "source")
    finding(tonsor.json("doctor", source, status=1), "error", "bad-config", "text_config.final")
    tonsor("convert", source, tmp_path / "out")
    assert '"final_logit_softcapping": 30.0' in (tmp_path / "out/config.json").read_text()


def test_what_a_ministral_must_state(tonsor, tmp_path):
    types = ["full_attention"] * 3
    llama = Llama(model_type="mistral", layer_types=types, sliding_window=None)
    tonsor("convert", llama.save(tmp_path / "source"), tmp_path / "out")
    assert read_config(tmp_path / "out") == llama.config | {"head_dim": 8, "sliding_window": 128}
    tonsor("diff", tmp_path / "source", tmp_path / "out")


@pytest.mark.parametrize("setting", ["use_sliding_window=false", "sliding_window=null"])
def test_a_window_that_is_switched_off_leaves_the_layer_types(tonsor, tmp_path, setting):
    llama = Llama(model_type="qwen2", use_sliding_window=True, sliding_window=4)
    llama.config["layer_types"] = ["full_attention", "sliding_attention", "sliding_attention"]
    for layer in range(3):
        for part, rows in (("q", 48), ("k", 16), ("v", 16)):
            llama.tensors[f"model.layers.{layer}.self_attn.{part}_proj.bias"] = Tensor.of(
                range(rows)
            )
    source = llama.save(tmp_path / "source")
    healthy(tonsor, source)
    finding(tonsor.json("doctor", source, setting, status=1), "error", "bad-config", "layer_types")
    tonsor("convert", source, tmp_path / "out", setting)
    assert read_config(tmp_path / "out")["layer_types"] == ["full_attention"] * 3


def test_an_unknown_type_of_layer(tonsor, tmp_path):
    llama = Llama(model_type="ministral", head_dim=8, layer_types=["chunked_attention"] * 3)
    source = llama.save(tmp_path / "source")
    tonsor.refuses("convert", source, tmp_path / "out", code="bad-config", says="chunked_attention")
