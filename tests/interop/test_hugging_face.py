"""Folders that transformers 5 saved must come out loadable by both 5 and 4."""

import pytest
import torch

import judge

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
MODELS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "wide-heads": ("llama", {"head_dim": 16}),
    "scaled-rope": ("llama", {"rope_parameters": LLAMA3_ROPE, "rope_theta": 500000.0}),
    "mistral": ("mistral", {"rope_theta": 1e6, "sliding_window": 4}),
    "qwen2": ("qwen2", {"rope_theta": 1e6}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
}


@pytest.mark.parametrize("name", MODELS)
def test_to_bin_shards_and_back(tonsor, tmp_path, assert_logits, name):
    source, shards, back = (tmp_path / name for name in ("source", "shards", "back"))
    family, settings = MODELS[name]
    model = judge.random_model(family, **settings)
    model.save_pretrained(source)

    tonsor("convert", source, shards, "--to", "hf-bin", "--max-shard-size", "60KB")
    tonsor("convert", shards, back, "--max-shard-size", "90KB")
    judge.assert_same_bits(judge.weights(back), judge.weights(source))
    for folder in (shards, back):
        assert_logits(folder, judge.logits_of(model))


def test_a_pythia_state_dict_gets_the_names_of_a_save(tonsor, tmp_path):
    model = judge.random_model("gpt_neox", num_key_value_heads=6)
    model.save_pretrained(tmp_path / "saved")
    torch.save(model.state_dict(), tmp_path / "state.pt")
    tonsor("convert", tmp_path / "state.pt", tmp_path / "out", "--like", tmp_path / "saved")
    judge.assert_same_bits(judge.weights(tmp_path / "out"), judge.weights(tmp_path / "saved"))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_cast_is_recorded_in_the_config(tonsor, tmp_path, dtype):
    model = judge.random_model()
    model.save_pretrained(tmp_path / "source")
    tonsor("convert", tmp_path / "source", tmp_path / "out", "--dtype", dtype)
    wanted = model.to(getattr(torch, dtype)).state_dict()
    judge.assert_same_bits(judge.load(tmp_path / "out").state_dict(), wanted)


def test_a_variant_is_found(tonsor, tmp_path, assert_logits):
    model = judge.random_model()
    model.save_pretrained(tmp_path / "source", variant="fp32", max_shard_size="90KB")
    tonsor("convert", tmp_path / "source", tmp_path / "out")
    assert_logits(tmp_path / "out", judge.logits_of(model))
