"""Composer's forms, made here with the real torch.save from real transformers models."""

import datetime
import json
import random

import numpy as np
import pytest
import torch
from torch.nn import functional

import judge
from harness.llama import composer_name


def shearing_logits(state, heads, epsilon=1e-5):
    """LLM-Shearing's Llama: square projections, RoPE base 10000 and a head of its own."""
    weights = {name.removeprefix("model.transformer."): t.float() for name, t in state.items()}
    x = weights.pop("wte.weight")[judge.TOKENS[0]]
    length, size = len(x), x.shape[1] // heads
    angles = torch.outer(torch.arange(length), 1e4 ** -(torch.arange(0, size, 2) / size)).repeat(
        1, 2
    )

    def linear(name, x):
        return x @ weights.pop(f"{name}.weight").T

    def norm(name, x):
        return functional.rms_norm(x, x.shape[1:], weights.pop(f"{name}.weight"), epsilon)

    def rotate(x):
        first, second = x.chunk(2, -1)
        return x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()

    for block in (f"blocks.{i}" for i in range(sum("ln_1" in name for name in weights))):
        h = norm(f"{block}.ln_1", x)
        q, k, v = (
            linear(f"{block}.attn.w{c}", h).view(length, heads, size).transpose(0, 1) for c in "qkv"
        )
        h = functional.scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True)
        x = x + linear(f"{block}.attn.out_proj", h.transpose(0, 1).flatten(1))
        h = norm(f"{block}.ln_2", x)
        h = functional.silu(linear(f"{block}.mlp.gate_proj", h)) * linear(f"{block}.mlp.up_proj", h)
        x = x + linear(f"{block}.mlp.down_proj", h)
    logits = linear("output", norm("ln_f", x))
    assert not weights, "a strict load would refuse these"
    return logits[None]


def save_trainer_file(path, weights, integrations=None):
    moments = {
        i: {"exp_avg": t + 1, "step": torch.tensor(9.0)} for i, t in enumerate(weights.values())
    }
    state = {
        "model": weights,
        "optimizers": {
            "DecoupledAdamW": {"state": moments, "param_groups": [{"betas": (0.9, 0.95)}]}
        },
        "timestamp": {"Timestamp": {"batch": 9, "total_wct": datetime.timedelta(seconds=5)}},
        "integrations": integrations or {},
        "metadata": {"torch_version": torch.__version__},
    }
    rng = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    path.parent.mkdir(exist_ok=True)
    torch.save({"state": state, "rng": [rng]}, path)
    return path


def bare_state(model):
    return {composer_name(name): tensor for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("kv_heads", "dtype"), [(1, torch.float16), (2, torch.bfloat16), (6, torch.float32)]
)
def test_to_composer_and_back(tonsor, tmp_path, assert_logits, kv_heads, dtype, tied):
    source, composer, back = (tmp_path / name for name in ("source", "composer.pt", "back"))
    model = judge.random_model(dtype=dtype, num_key_value_heads=kv_heads, tie_word_embeddings=tied)
    model.save_pretrained(source, max_shard_size="50KB")
    logits = judge.logits(source)

    tonsor("convert", source, composer, "--to", "composer")
    found = shearing_logits(judge.load_torch(composer), heads=6)
    torch.testing.assert_close(found, logits, atol=2e-4, rtol=1e-4)
    tonsor("convert", composer, back)
    judge.assert_same_bits(judge.weights(back), judge.weights(source))
    assert_logits(back, logits)


def test_bare_file_with_llm_shearings_arguments(tonsor, tmp_path, assert_logits):
    model = judge.random_model(num_key_value_heads=6)
    torch.save(bare_state(model), tmp_path / "pruned-latest-rank0.pt")
    pairs = "model_class=LlamaForCausalLM hidden_size=48 num_attention_heads=6 num_hidden_layers=3"
    pairs += " intermediate_size=56 num_key_value_heads=6 _name_or_path=sheared rms_norm_eps=1e-5"
    tonsor("convert", tmp_path / "pruned-latest-rank0.pt", tmp_path / "out", *pairs.split())
    assert_logits(tmp_path / "out", judge.logits_of(model))


@pytest.mark.parametrize("base", [10000.0, 500000.0])
@pytest.mark.parametrize("given", ["run", "run/latest-rank0.pt"])
def test_trainer_file_tells_heads_and_rope(tonsor, tmp_path, assert_logits, given, base):
    model = judge.random_model(num_key_value_heads=6, rope_theta=base)
    rotary = model.model.rotary_emb.inv_freq
    buffers = {f"model.transformer.blocks.{i}.attn.rotary_emb.inv_freq": rotary for i in range(3)}
    older = bare_state(judge.random_model(num_key_value_heads=6, seed=1))
    save_trainer_file(tmp_path / "run/ep0-ba900-rank0.pt", older | buffers)
    latest = save_trainer_file(tmp_path / "run/ep0-ba1000-rank0.pt", bare_state(model) | buffers)
    latest.with_name("latest-rank0.pt").symlink_to(latest.name)

    tonsor("convert", tmp_path / given, tmp_path / "out", "--set", "rms_norm_eps=1e-5")
    judge.assert_same_bits(judge.weights(tmp_path / "out"), model.state_dict())
    assert_logits(tmp_path / "out", judge.logits_of(model))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_llm_foundrys_wrapped_model(tonsor, tmp_path, assert_logits, family, tied):
    model = judge.random_model(family, tie_word_embeddings=tied, rope_theta=5e5, rms_norm_eps=0.01)
    config = {"file_extension": ".json", "content": model.config.to_dict()}
    tokenizer = {
        "tokenizer_config.json": {"file_extension": ".json", "content": {"bos_token": "<s>"}},
        "tokenizer.model": {"file_extension": ".model", "content": bytes(range(256))},
    }
    path = save_trainer_file(
        tmp_path / "ep1-ba20-rank0.pt",
        {f"model.{name}": tensor for name, tensor in model.state_dict().items()},
        {"huggingface": {"model": {"config": config}, "tokenizer": tokenizer}},
    )
    out = tmp_path / "out"
    tonsor("convert", path, out)
    assert_logits(out, judge.logits_of(model))
    assert (out / "tokenizer.model").read_bytes() == bytes(range(256))
    assert json.loads((out / "tokenizer_config.json").read_text()) == {"bos_token": "<s>"}
