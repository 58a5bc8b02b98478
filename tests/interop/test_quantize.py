"""What `quantize` writes has, in llama.cpp and in transformers, the divergence that it reported."""

import pytest
import torch

from harness.quantize import BLOCKS, Text
from harness.text import write_byte_tokenizer
from test_gguf import saved

SIZES = BLOCKS | {"vocab_size": 256, "num_hidden_layers": 2, "intermediate_size": 256}


@pytest.fixture
def text(tmp_path):
    return Text(tmp_path)


def source_of(folder, family):
    own = {"num_key_value_heads": 4} if family in ("gpt2", "gpt_neox") else {}
    own |= {"num_local_experts": 2} if family == "mixtral" else {}  # so no route can change
    model = saved(folder, family, **SIZES | own)
    write_byte_tokenizer(folder)
    return model


def logits_of(model, text):
    with torch.no_grad():
        return model(torch.tensor([list(text.held_out)])).logits


def divergence(found, wanted):
    found, wanted = (logits[0, :-1].log_softmax(-1) for logits in (found, wanted))
    return float((wanted.exp() * (wanted - found)).sum(-1).mean())


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("llama", "quantize --type q3_k_m"),
        ("qwen3", "quantize --type iq4_xs --method awq"),
        ("mixtral", "quantize --type q4_k_s --method gptq"),
        ("gpt2", "quantize --type q4_0"),
        ("gpt_neox", "quantize --type q4_1"),
        ("qwen3", "quantize --type q2_k --method rtn --recover 1k"),
        ("gemma2", "quantize --type q4_0"),
        ("phi3", "shear --ffn 96 --layers 1 --dtype q4_0"),
        ("llama", "prune --sparsity 2:4 --dtype q4_k_m"),
    ],
)
def test_llama_cpp_has_the_reported_divergence(tonsor, llama_cpp, text, tmp_path, family, words):
    """It decodes the blocks first, since it would round the activations too."""
    model, out = source_of(tmp_path / "in", family), tmp_path / "out.gguf"
    command, *flags = words.split()
    report = tonsor.json(command, tmp_path / "in", out, *flags, *text.flags, "--no-sync")
    assert report.get("recovered", True)
    llama_cpp.quantize(out, (floats := tmp_path / "f32.gguf"), "F32", "--allow-requantize")
    wanted, tokens = logits_of(model, text), list(text.held_out)
    exact, direct = (divergence(llama_cpp.logits(path, tokens), wanted) for path in (floats, out))
    assert exact == pytest.approx(report["kl_divergence"], rel=0.01)
    assert direct == pytest.approx(report["kl_divergence"], rel=0.2)
