"""transformers must load Tonsor's GPTQ and AWQ, whole, and compute what Tonsor's values give."""

import pytest
import safetensors.torch
import torch
import transformers

import judge
import packed_models as packed
from harness.llama import read_config
from harness.quantize import Text
from harness.text import write_byte_tokenizer
from test_quantize import divergence, logits_of

DENSE = [family for family in judge.FAMILIES if family not in ("mixtral", "qwen3_moe")]


@pytest.mark.parametrize(
    ("form", "family", "job"),
    [
        *(("gptq", family, "convert --dtype w4a16") for family in DENSE),
        *(("awq", family, "convert --dtype w4a16") for family in DENSE if family != "gpt2"),
        *(("gptq", "llama", job) for job in packed.JOBS + packed.OTHER_BITS),
        *(("awq", "llama", job) for job in packed.JOBS),
    ],
)
def test_transformers_loads(tonsor, tmp_path, form, family, job):
    source = packed.save(family, tmp_path / "in", torch.float16)
    out = packed.run(tonsor, job, source, tmp_path / "out", form)
    model = judge.load(out)
    if "--group-size -1" in job:  # which the default kernel does not take, as Tonsor warns
        plain = {
            "gptq": transformers.GPTQConfig(4, backend="torch"),
            "awq": transformers.AwqConfig(backend="torch_awq"),
        }
        model = transformers.AutoModelForCausalLM.from_pretrained(
            out, quantization_config=plain[form]
        )
    found, wanted = judge.logits_of(model), packed.decoded_logits(tonsor, out)
    assert packed.distance(found, wanted) < 0.012  # its 4-bit kernel works in bf16


@pytest.mark.parametrize(
    ("form", "words"),
    [
        *((form, "quantize --type w4a16") for form in ("gptq", "awq", "compressed-tensors")),
        *((form, "quantize --type w4a16_asym --method gptq") for form in ("gptq", "awq")),
        *((form, "quantize --type w4a16 --method awq") for form in ("gptq", "awq")),
        *(("gptq", f"quantize --type {kind}") for kind in ("w2a16", "w3a16_asym", "w8a16")),
        ("gptq", "prune --sparsity 2:4 --dtype w4a16"),
        ("awq", "shear --ffn 128 --dtype w4a16"),
        ("compressed-tensors", "quantize --type w3a16_asym"),
        ("compressed-tensors", "quantize --type fp8"),
    ],
)
def test_transformers_has_the_reported_divergence(tonsor, tmp_path, form, words):
    source = write_byte_tokenizer(
        packed.save("llama", tmp_path / "in", torch.float16, vocab_size=256)
    )
    text, out, (command, *flags) = Text(tmp_path), tmp_path / "out", words.split()
    report = tonsor.json(command, source, out, *flags, "--format", form, *text.flags)
    models = judge.load(out), judge.load(source, dtype=torch.float32)
    found = divergence(*(logits_of(model, text).float() for model in models))
    # At 8 bits, the kernel's own rounding shows.
    assert found == pytest.approx(report["kl_divergence"], rel=0.01, abs=1e-5)


def assert_loads(tonsor, folder):
    found, wanted = judge.logits_of(judge.load(folder)), packed.decoded_logits(tonsor, folder)
    assert packed.distance(found, wanted) < 0.012  # its 4-bit kernel works in bf16


def awq_with(tonsor, family, folder, ending, change):
    """Tonsor's AWQ, with the tensors of that ending changed."""
    source = packed.save(family, folder.with_name("in"), torch.float16)
    tensors = judge.weights(packed.run(tonsor, "convert --dtype w4a16", source, folder, "awq"))
    changed = {name: change(t) for name, t in tensors.items() if name.endswith(ending)}
    assert changed
    safetensors.torch.save_file(tensors | changed, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_activations_are_divided(tonsor, tmp_path):
    def uneven(scales):
        return torch.linspace(0.5, 2, len(scales), dtype=scales.dtype)

    assert_loads(tonsor, awq_with(tonsor, "gpt_neox", tmp_path / "awq", "act.scales", uneven))


def test_a_repacking_in_gptq_v2(tonsor, tmp_path):
    def with_a_zero(words):
        words[0, 0] &= ~15
        return words

    source, out = (
        awq_with(tonsor, "llama", tmp_path / "awq", "qzeros", with_a_zero),
        tmp_path / "out",
    )
    tonsor("convert", source, out, "--format", "gptq")
    assert read_config(out)["quantization_config"]["checkpoint_format"] == "gptq_v2"
    assert_loads(tonsor, out)
