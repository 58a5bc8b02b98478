"""DeepSeek-V3 at its real size, in files that take no room. One of its blocks is 46 GB in f32. The
engine holds one expert at a time, so it needs far less."""

import json
import math
import re

import pytest

from harness.families import deepseek_v3
from harness.llama import CONFIG
from harness.tensors import write_sparse_safetensors
from harness.text import write_byte_tokenizer, write_random_text

GB = 10**9
SHARDS, FP8_BLOCK = 163, 128
SHAPES = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "vocab_size": 129_280,
    "hidden_size": 7168,
    "intermediate_size": 18_432,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 2048,
    "max_position_embeddings": 163_840,
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK] * 2},
}


def parts_of(name, shape):
    if "_proj" not in name:
        return {name: ("f32" if name.endswith("bias") else "bf16", shape)}
    blocks = tuple(math.ceil(size / FP8_BLOCK) for size in shape)
    return {name: ("f8_e4m3", shape), name + "_scale_inv": ("f32", blocks)}


def save_huge(folder, **changes):
    config = CONFIG | SHAPES | changes
    weights = [parts_of(*each) for each in deepseek_v3(config).items()]
    size, weight_map = math.ceil(len(weights) / SHARDS), {}
    for shard in range(math.ceil(len(weights) / size)):
        name = f"model-{shard + 1:05}-of-{SHARDS:06}.safetensors"
        layout = {k: v for parts in weights[shard * size :][:size] for k, v in parts.items()}
        write_sparse_safetensors(folder / name, layout)
        weight_map |= dict.fromkeys(layout, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))
    return write_byte_tokenizer(folder)


@pytest.fixture(scope="module")
def model(new_folder):
    return save_huge(new_folder("huge"))


@pytest.fixture(scope="module")
def data(new_folder):
    """Enough for the default calibration. To write its own text, a model must fit in memory."""
    return ["--data", write_random_text(new_folder("data") / "text.txt", 270_000), "--threads", 2]


def least_bytes(tonsor, *args):
    error = tonsor.refuses(*args, "--memory", "1MB", code="too-little-memory")
    return int(re.search(r"--memory (\d+)MB", error["fix"])[1]) * 10**6


def test_its_size(tonsor, model):
    assert round(tonsor.json("inspect", model)["parameters"] / 10**9) == 671


def test_eval_of_its_experts_needs_little(tonsor, new_folder, data):
    model = save_huge(new_folder("experts"), num_hidden_layers=2, first_k_dense_replace=0)
    assert least_bytes(tonsor, "eval", model, *data) < 2 * GB


def test_eval_needs_little_more_than_one_of_its_dense_mlps(tonsor, model, data):
    dense = 3 * SHAPES["hidden_size"] * SHAPES["intermediate_size"] * 4
    assert least_bytes(tonsor, "eval", model, *data) < dense + GB


@pytest.mark.parametrize("words", ["shear --ffn 1024 --heads 64", "prune --sparsity 2:4"])
def test_a_healed_cut_needs_under_16_gb(tonsor, model, data, out, words):
    command, *flags = words.split()
    cut = [command, model, out, *flags, "--heal", *data, "--dry-run"]
    least = least_bytes(tonsor, *cut)
    forecast = tonsor.json(*cut, "--memory", least)["forecast"]["memory_bytes"]
    assert least - 10**6 <= forecast <= least < 16 * GB


def test_a_cut_wants_more_text_the_less_of_it_each_expert_sees(tonsor, model, data, out):
    cut = ["prune", model, out, "--sparsity", 0.5, *data, "--dry-run", "--memory", "16GB"]
    messages = [each["message"] for each in tonsor.json(*cut)["findings"]]
    windows = 4 * 7168 * (256 // 8) // 512
    assert any(f"{windows} would suit this model" in message for message in messages)
