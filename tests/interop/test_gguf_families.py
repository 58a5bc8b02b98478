"""The families that have more to them than a Llama's attention and MLP, in llama.cpp and back."""

import json

import pytest
import safetensors.torch
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import judge
import newer_families
from harness.program import codes
from harness.quantize import Text
from harness.text import write_random_text
from llama_cpp import as_anothers, gguf, keys_of, tensors_of
from test_gguf_types import their_imatrix, values_of
from test_quantize import divergence, logits_of

# Their settings, as far as llama.cpp has them.
DELTA = {"linear_key_head_dim": 12}
LATENT = {"rms_norm_eps": 1e-6}
OSS = {"rope_parameters": newer_families.YARN | {"rope_theta": 1e4, "truncate": True}}
LLAMA4 = {"no_rope_layer_interval": 4, "attention_chunk_size": 8192, "floor_scale": 8192}
LLAMA4 |= {"attn_scale": 0.1}
SETTINGS = {name: {} for name in newer_families.DECODERS | newer_families.WRAPPERS} | {
    "baichuan2-13b": {"num_hidden_layers": 40},
    "deepseek_v2": LATENT | {"num_experts_per_tok": 2},
    "deepseek_v2-lite": LATENT,
    "deepseek_v3": LATENT,
    "gpt_oss": OSS,
    "gemma4": {"use_bidirectional_attention": "vision"},
    "olmo3": {"rope_theta": 5e5},
    "qwen2_moe": {"mlp_only_layers": [], "use_sliding_window": False},
    "gemma3": {"query_pre_attn_scalar": 16},
}
SETTINGS |= {name: DELTA for name in SETTINGS if name.startswith(("qwen3_5", "qwen3_next"))}
SETTINGS |= {name: LLAMA4 for name in SETTINGS if name.startswith("llama4")}
del SETTINGS["opt"], SETTINGS["opt-350m"], SETTINGS["baichuan-13b"]


def saved(folder, name, **settings):
    model = newer_families.random_model(name, **SETTINGS.get(name, {}) | settings)
    model.save_pretrained(folder)
    return model


def with_table(model):
    """llama.cpp looks GELU up in a table of f16."""

    def look_up(module, inputs, output):
        return module.forward(inputs[0].half().float()).half().float().where(output < 10, output)

    for module in model.modules():
        if "GELU" in type(module).__name__:
            module.register_forward_hook(look_up)
    return model


def assert_computes(found, model):
    """An input to GELU that lies between two of the table's may still fall the other way."""
    wanted = judge.logits_of(with_table(model))
    has_gelu = model.config.model_type.startswith(("gemma", "phi"))
    atol = 2e-3 * wanted.abs().max().item() if has_gelu else 2e-4
    torch.testing.assert_close(found, wanted, atol=atol, rtol=1e-4)


def assert_same_tensors(path, other):
    ours, theirs = tensors_of(path), tensors_of(other)
    assert set(ours) == set(theirs)
    for name, (kind, data) in theirs.items():
        assert (ours[name][0], ours[name][1].tobytes()) == (kind, data.tobytes()), name


def types_of(path):
    return {name: kind.name.lower() for name, (kind, _) in tensors_of(path).items()}


@pytest.mark.parametrize("name", SETTINGS)
def test_written_and_read_back(tonsor, llama_cpp, tmp_path, name):
    source, path, copy = tmp_path / "in", tmp_path / "out.gguf", tmp_path / "copy.gguf"
    model = saved(source, name)
    wanted = judge.logits_of(model)
    report = tonsor.json("convert", source, path, "--no-sync")
    assert ("left-out" in codes(report, "warning")) == (name in newer_families.WRAPPERS)
    assert_computes(llama_cpp.logits(path), model)

    # From the keys alone, as of a file that Tonsor did not write.
    anothers = as_anothers(path, tmp_path / "anothers.gguf")
    assert "unsupported" not in codes(tonsor.json("convert", anothers, copy, "--no-sync"), "note")
    assert_same_tensors(copy, path)
    if model.config.model_type in ("baichuan", "deepseek"):  # which transformers cannot load
        assert_computes(llama_cpp.logits(copy), model)
    else:
        tonsor("convert", anothers, tmp_path / "back", "--no-sync")
        torch.testing.assert_close(judge.logits(tmp_path / "back"), wanted, atol=2e-4, rtol=1e-4)


YARN = newer_families.YARN


@pytest.mark.parametrize(
    "scaling",
    [None, YARN, YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}, YARN | {"mscale_all_dim": 1.0}],
)
def test_the_scale_of_latent_attention(tonsor, llama_cpp, tmp_path, scaling):
    model = saved(tmp_path / "in", "deepseek_v3", rope_scaling=scaling, num_hidden_layers=3)
    tonsor("convert", tmp_path / "in", path := tmp_path / "out.gguf", "--no-sync")
    assert_computes(llama_cpp.logits(path), model)
    tonsor("convert", as_anothers(path, tmp_path / "anothers.gguf"), tmp_path / "back", "--no-sync")
    assert_computes(judge.logits(tmp_path / "back"), model)


def test_gpt_oss_as_published_has_its_yarn_rounded(tonsor, llama_cpp, tmp_path):
    yarn = YARN | {"rope_theta": 1e4, "truncate": False}
    saved(tmp_path / "in", "gpt_oss", rope_parameters=yarn)
    report = tonsor.json("convert", tmp_path / "in", tmp_path / "out.gguf", "--no-sync")
    assert "cannot-express" in codes(report, "warning")
    assert_computes(llama_cpp.logits(tmp_path / "out.gguf"), saved(tmp_path / "rounded", "gpt_oss"))


# ---- Cuts ----


@pytest.mark.parametrize(
    ("name", "cut"),
    [
        ("deepseek_v3", {"blocks": [0, 3]}),
        ("baichuan2-7b", {"blocks": [1]}),
        ("gpt_oss", {"blocks": [1, 2]}),
        ("qwen3_5_text", {"blocks": [1]}),
        ("qwen2_moe", {"mlp": [1], "attn": [2]}),
        ("olmo3", {"mlp": [1], "attn": [2]}),
    ],
)
def test_dropped(tonsor, llama_cpp, tmp_path, name, cut):
    layers = {"num_hidden_layers": 4} if name == "qwen3_5_text" else {}
    model = saved(tmp_path / "in", name, **layers)
    flags = [f"--{kind}={','.join(map(str, numbers))}" for kind, numbers in cut.items()]
    tonsor("convert", tmp_path / "in", whole := tmp_path / "whole.gguf", "--no-sync")
    tonsor("drop", tmp_path / "in", tmp_path / "cut.gguf", *flags, "--no-sync")
    tonsor("drop", as_anothers(whole, tmp_path / "theirs.gguf"), tmp_path / "also.gguf", *flags)
    for path in ("cut.gguf", "also.gguf"):
        assert_computes(llama_cpp.logits(tmp_path / path), judge.skipping(model, **cut))


@pytest.mark.parametrize(
    ("name", "count"), [("qwen3_next", 3), ("cohere2", 4), ("llama4_text", 4), ("llama4_text", 1)]
)
def test_a_choice_of_blocks_keeps_the_period(tonsor, llama_cpp, tmp_path, name, count):
    source, path = tmp_path / "in", tmp_path / "cut.gguf"
    model = saved(source, name, num_hidden_layers=9)
    newer_families.write_byte_tokenizer(source)
    flags = ["--count", count, "--no-heal", "--no-sync", *Text(tmp_path).flags]
    report = tonsor.json("drop", source, path, *flags)
    assert_computes(
        llama_cpp.logits(path), judge.skipping(model, blocks=report["dropped"]["blocks"])
    )


@pytest.mark.parametrize(
    ("name", "settings", "says"),
    [
        ("opt", {}, "no architecture for a model that is opt"),
        ("baichuan-13b", {"num_hidden_layers": 3}, "ALiBi only with 40 blocks"),
        ("deepseek", {"norm_topk_prob": True}, "norm_topk_prob true"),
        ("deepseek", {"moe_layer_freq": 2}, "blocks without experts after one with them"),
        ("deepseek_v2", {"num_experts_per_tok": 3}, "by their best two"),
        ("deepseek_v3", {"num_hidden_layers": 26}, "26 blocks to have no q_lora_rank"),
        ("deepseek_v3", {"rope_interleave": False}, "rope_interleave false"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob true"),
        ("gpt_oss", {"num_hidden_layers": 1, "layer_types": ["full_attention"]}, "no such period"),
        ("olmoe", {"clip_qkv": 0.5}, "clip_qkv"),
        ("olmo3", {"rope_theta": 1e4}, "another rope_theta"),
        ("phi", {"qk_layernorm": True}, "qk_layernorm true"),
        ("cohere2", {"layer_types": ["full_attention"] * 5}, "only blocks without a window"),
        ("qwen3_next", {"linear_key_head_dim": 10}, "linear_key_head_dim"),
        ("qwen3_next", {"attention_bias": True}, "q_proj.bias"),
        ("gemma4_text", {"num_kv_shared_layers": 2}, "shared keys from other blocks"),
        ("llama4_text", {"use_qk_norm": False}, "use_qk_norm is off"),
        ("llama4_text", {"moe_layers": [0, 3]}, "other blocks than every Nth"),
        ("llama4_text", {"no_rope_layer_interval": 3}, "one block in 4"),
    ],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused(tonsor, tmp_path, name, settings, says):
    saved(tmp_path / "in", name, **settings)
    words = ["convert", tmp_path / "in", tmp_path / "out.gguf", "--dry-run"]
    tonsor.refuses(*words, code="cannot-express", says=says)


# ---- Quantised ----

# Rows of whole blocks, of which the hidden states' are of every type. A token goes to every expert,
# so that no rounding changes its route.
WIDE = {"hidden_size": 256, "intermediate_size": 64, "moe_intermediate_size": 32}
WIDE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
WIDE_DELTA = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_value_heads": 8}
WIDE_DELTA |= {
    "full_attention_interval": 2,
    "shared_expert_intermediate_size": 32,
    "num_experts": 2,
}
WIDE_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 96, "v_head_dim": 16}
WIDE_LATENT |= {"qk_nope_head_dim": 32, "first_k_dense_replace": 1, "n_routed_experts": 3}
WIDE_LATENT |= {"n_group": 1, "topk_group": 1}
WIDE_GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_hidden_layers": 4}
WIDE_GEMMA |= {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 32, "num_experts": 2}
WIDE_GEMMA |= {"vocab_size_per_layer_input": 256}
QUANTISED = {
    "deepseek_v3": WIDE_LATENT,
    "gpt_oss": {"num_local_experts": 2, "num_experts_per_tok": 2},
    "qwen3_next": WIDE_DELTA,
    "qwen3_5_moe": WIDE_DELTA,
    "gemma4_text-moe": WIDE_GEMMA,
}


def wide(folder, name, **more):
    """With weights as small as a trained model's, or any rounding would change all the logits."""
    model = newer_families.random_model(name, **SETTINGS[name] | WIDE | QUANTISED[name] | more)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.25 if parameter.ndim > 1 else 1)
    model.save_pretrained(folder)
    newer_families.write_byte_tokenizer(folder)
    return model


@pytest.mark.parametrize("name", QUANTISED)
def test_a_mix_with_llama_cpps_imatrix(tonsor, llama_cpp, tmp_path, name):
    source, floats, ours = tmp_path / "in", tmp_path / "f32.gguf", tmp_path / "ours.gguf"
    model = wide(source, name)
    tonsor("convert", source, floats, "--no-sync")
    imatrix = their_imatrix(floats, tmp_path / "im.gguf", write_random_text(tmp_path / "text", 200))
    flags = ["--dtype", "q4_k_m", "--imatrix", imatrix, "--no-sync"]
    assert "missing-tensor" not in codes(tonsor.json("convert", source, ours, *flags), "warning")
    theirs = llama_cpp.quantize(floats, tmp_path / "theirs.gguf", "Q4_K_M", "--imatrix", imatrix)
    assert types_of(ours) == types_of(theirs)
    wanted = judge.logits_of(model)
    assert divergence(llama_cpp.logits(ours), wanted) < 2 * divergence(
        llama_cpp.logits(theirs), wanted
    )

    tonsor("convert", theirs, tmp_path / "copy.gguf", "--no-sync")
    assert_same_tensors(tmp_path / "copy.gguf", theirs)


@pytest.mark.parametrize("name", QUANTISED)
def test_llama_cpp_has_the_reported_divergence(tonsor, llama_cpp, tmp_path, name):
    """It decodes the blocks first, since it would round the activations too."""
    source, out, text = tmp_path / "in", tmp_path / "out.gguf", Text(tmp_path)
    wanted = logits_of(with_table(wide(source, name)), text)
    goal = ["--bits", 6] if name.startswith("gemma4") else ["--type", "q4_0"]
    report = tonsor.json("quantize", source, out, *goal, *text.flags, "--no-sync")
    assert "quantized" not in codes(report, "warning")
    large = ("_exps.weight", "token_embd.weight", "ssm_out.weight")
    assert all("q" in kind for n, kind in types_of(out).items() if n.endswith(large))
    floats = llama_cpp.quantize(out, tmp_path / "f32.gguf", "F32", "--allow-requantize")
    found = divergence(llama_cpp.logits(floats, list(text.held_out)), wanted)
    assert found == pytest.approx(report["kl_divergence"], rel=0.01)
    bits = 8 * sum(data.nbytes for _, data in tensors_of(out).values()) / report["parameters"]
    assert bits == pytest.approx(report["bits_per_weight"], rel=1e-3)


def test_a_type_that_is_not_decoded_is_still_copied(tonsor, llama_cpp, tmp_path):
    wide(tmp_path / "in", "gpt_oss")
    tonsor("convert", tmp_path / "in", tmp_path / "f32.gguf", "--no-sync")
    theirs = llama_cpp.quantize(tmp_path / "f32.gguf", tmp_path / "theirs.gguf", "TQ2_0")
    assert "unsupported" in codes(tonsor.json("convert", theirs, tmp_path / "copy.gguf"), "note")
    assert_same_tensors(tmp_path / "copy.gguf", theirs)


def test_our_imatrix_has_the_heads_in_llama_cpps_order(tonsor, llama_cpp, tmp_path):
    """The text is one window over and over, so it does not matter which ones each takes."""
    source, ours, text = tmp_path / "in", tmp_path / "ours.gguf", tmp_path / "text.txt"
    wide(source, "qwen3_5_moe")
    tonsor("convert", source, tmp_path / "f32.gguf", "--no-sync")
    text.write_bytes(write_random_text(text, 64).read_bytes() * 12)
    theirs = their_imatrix(tmp_path / "f32.gguf", tmp_path / "theirs.gguf", text)
    flags = ["--type", "q4_0", "--method", "imatrix", "--save-imatrix", ours, "--no-sync"]
    flags += ["--data", text, "--seq-len", 64, "--samples", 4]
    tonsor("quantize", source, tmp_path / "out.gguf", *flags)
    for name in ("blk.0.ssm_out.weight", "blk.0.ffn_up_shexp.weight", "blk.0.attn_gate.weight"):
        found, wanted = (
            v[f"{name}.in_sum2"] / v[f"{name}.counts"] for v in map(values_of, (ours, theirs))
        )
        assert found.ravel() == pytest.approx(wanted.ravel(), rel=0.02)


def test_mxfp4_experts_are_repacked_without_loss(tonsor, llama_cpp, tmp_path):
    """Making MXFP4 needs a GPU, so the bytes are random, and transformers decodes them."""
    source, path = tmp_path / "in", tmp_path / "out.gguf"
    model = wide(source, "gpt_oss")
    stored, random = judge.weights(source), {"generator": torch.Generator().manual_seed(0)}
    for name, parameter in model.named_parameters():
        if parameter.ndim == 3:
            experts, inputs, outputs = stored.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            blocks = stored[f"{name}_blocks"] = torch.randint(256, (*shape, 16), **random).byte()
            scales = stored[f"{name}_scales"] = torch.randint(118, 122, shape, **random).byte()
            parameter.data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    safetensors.torch.save_file(stored, source / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4"}
    (source / "config.json").write_text(json.dumps(config))

    assert "repacked" in codes(tonsor.json("convert", source, path, "--no-sync"), "note")
    assert keys_of(path)["general.file_type"] == gguf.LlamaFileType.MOSTLY_MXFP4_MOE
    floats = llama_cpp.quantize(path, tmp_path / "f32.gguf", "F32", "--allow-requantize")
    assert_computes(llama_cpp.logits(floats), model)
    tonsor("convert", source, mixed := tmp_path / "mixed.gguf", "--dtype", "q8_0", "--no-sync")
    for name in ("blk.1.ffn_up_exps.weight", "blk.0.ffn_down_exps.weight"):
        assert types_of(path)[name] == types_of(mixed)[name] == "mxfp4"
    assert types_of(mixed)["blk.0.attn_q.weight"] == "q8_0"
    tonsor("convert", mixed, tmp_path / "copy.gguf", "--no-sync")
    assert_same_tensors(tmp_path / "copy.gguf", mixed)
