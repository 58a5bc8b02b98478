"""Only known arithmetic is run, and only on weights that stay as they were opened."""

import json
import os
import subprocess

import pytest

from harness.doctor import finding
from harness.families import save_family
from harness.llama import Llama, read_weights, write_weights
from harness.tensors import Tensor
from harness.text import write_byte_tokenizer, write_random_text

OWN_CODE = {"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}


@pytest.fixture
def llama():
    return Llama(vocab_size=256, num_hidden_layers=2, eos_token_id=None)


def saved(llama, folder):
    return write_byte_tokenizer(llama.save(folder))


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.1.self_attn.q_proj.alpha",
        "model.layers.1.mlp.up_proj.weight_scale",
        "model.layers.1.classifier.weight",
        "model.embed_norm.weight",
    ],
)
def test_an_unknown_tensor(tonsor, llama, tmp_path, name):
    llama.tensors[name] = Tensor.of(range(8))
    source = saved(llama, tmp_path / "llama")
    tonsor.refuses("generate", source, code="unknown-tensor", says=name)
    tonsor.refuses("prune", source, tmp_path / "out", "--sparsity", 0.5, code="unknown-tensor")
    tonsor("convert", source, tmp_path / "out")


def test_another_head_is_harmless(tonsor, llama, tmp_path):
    plain = saved(llama, tmp_path / "plain")
    llama.tensors["v_head.summary.weight"] = Tensor.of(range(48))
    report = tonsor.json("diff", saved(llama, tmp_path / "ppo"), plain, "--logits", "--seq-len", 8)
    finding(report, "warning", "skipped", "v_head.summary.weight")


def test_routing_that_only_deepseeks_own_code_obeys(tonsor, tmp_path):
    source = save_family("deepseek_v3", tmp_path / "in")
    tonsor("generate", source, "--max-tokens", 1, "scoring_func=sigmoid")
    tonsor.refuses("generate", source, "scoring_func=softmax", says=["scoring_func"])

    weights = {name: t for name, t in read_weights(source).items() if "correction" not in name}
    write_weights(source, weights)
    v2 = ["generate", source, "--max-tokens", 1, "model_type=deepseek_v2", "n_shared_experts=1"]
    code = "auto_map=" + json.dumps({"AutoModel": "modeling_deepseek.DeepseekV2Model"})
    tonsor(*v2, "norm_topk_prob=true")
    tonsor(*v2, "norm_topk_prob=false", code)
    tonsor.refuses(*v2, "norm_topk_prob=true", code, code="unsupported", says=["norm_topk_prob"])


def test_code_of_its_own(tonsor, llama, tmp_path):
    llama.config["auto_map"] = OWN_CODE
    source = saved(llama, tmp_path / "llama")
    for command in (["generate", source], ["convert", source, tmp_path / "meta", "--to", "meta"]):
        tonsor.refuses(*command, code="custom-code", says=["modeling_llama", "auto_map=null"])
        tonsor(*command, "--set", "auto_map=null")
    tokenizer = json.dumps({"AutoTokenizer": ["tokenization.Own", None]})
    tonsor("generate", source, "--max-tokens", 1, "--set", f"auto_map={tokenizer}")


@pytest.mark.parametrize("setting", ["is_causal=false", 'per_layer_config={"1": {"skip": []}}'])
def test_a_config_that_asks_for_more(tonsor, llama, tmp_path, setting):
    tonsor.refuses("generate", saved(llama, tmp_path / "llama"), setting, code="unsupported")


@pytest.mark.parametrize("command", ["eval", "against", "score", "diff", "generate"])
def test_weights_that_are_rewritten_meanwhile(tonsor, llama, tmp_path, command):
    """The file is written over and over, so some write falls between its opening and the end."""
    source, other = saved(llama, tmp_path / "llama"), saved(llama, tmp_path / "other")
    data = ["--data", write_random_text(tmp_path / "text.txt", 16000), "--seq-len", 128]
    words = {
        "eval": ["eval", source, *data],
        "against": ["eval", other, "--against", source, *data],
        "score": ["score", source, *data],
        "diff": ["diff", other, source, "--logits", *data, "--samples", 100],
        "generate": ["generate", source, "--max-tokens", 3000],
    }[command]
    with tonsor.start(*words, "--threads", 1, "--json") as process:
        for second in range(1, 1 << 30):
            os.utime(source / "model.safetensors", (second, second))
            try:
                output, _ = process.communicate(timeout=0.001)
                break
            except subprocess.TimeoutExpired:
                continue
    assert process.returncode == 2
    finding(json.loads(output), "error", "input-changed", source / "model.safetensors")
