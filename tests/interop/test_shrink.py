"""What `shrink` writes, cut and quantised, has in llama.cpp and in transformers the divergence that
it reported."""

import re

import pytest
import torch

import judge
import packed_models as packed
from harness.quantize import Text
from harness.text import write_byte_tokenizer
from test_compressed_tensors import loader  # noqa: F401
from test_gguf_families import wide, with_table
from test_quantize import divergence, logits_of, source_of

# The first cannot be a GGUF file without its last block, and the second's embeddings lose slices.
NEWER = {
    "deepseek_v3": {"moe_intermediate_size": 96},
    "gemma4_text-moe": {},
    "qwen3_next": {"num_hidden_layers": 4},
}


def shrink_by_cutting(tonsor, source, out, text):
    """To a size between what the smallest types allow and what the deepest cuts do."""
    error = tonsor.refuses("shrink", source, out, "--size", "1kB", code="impossible")
    units = {"k": 1e3, "M": 1e6}
    _, uncut, least = (
        float(n) * units[u] for n, u in re.findall(r"([\d.]+) (k|M)B", error["message"])
    )
    size = int(0.7 * uncut + 0.3 * least)
    report = tonsor.json("shrink", source, out, "--size", size, *text.flags, "--no-sync")
    assert report["shape"] != report["shape_before"]
    return report


@pytest.mark.parametrize("family", ["llama", "gpt2", *NEWER])
def test_a_file_in_llama_cpp(tonsor, llama_cpp, tmp_path, family):
    """It decodes the blocks first, since it would round the activations too."""
    source, out, text = tmp_path / "in", tmp_path / "out.gguf", Text(tmp_path)
    model = (
        with_table(wide(source, family, **NEWER[family]))
        if family in NEWER
        else source_of(source, family)
    )
    report = shrink_by_cutting(tonsor, source, out, text)
    assert 0.98 < out.stat().st_size / report["max_bytes"] <= 1
    floats = llama_cpp.quantize(out, tmp_path / "f32.gguf", "F32", "--allow-requantize")
    found = divergence(llama_cpp.logits(floats, list(text.held_out)), logits_of(model, text))
    assert found == pytest.approx(report["kl_divergence"], rel=0.01)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_folder_in_transformers(tonsor, loader, tmp_path, family):  # noqa: F811
    source, out = (
        packed.save(family, tmp_path / "in", torch.bfloat16, vocab_size=256),
        tmp_path / "out",
    )
    report = shrink_by_cutting(tonsor, write_byte_tokenizer(source), out, Text(tmp_path))
    assert sum(each.stat().st_size for each in out.iterdir()) <= report["max_bytes"]
    found = loader.logits(out, judge.kind_of(out), "auto")
    assert packed.distance(found.float(), packed.decoded_logits(tonsor, out)) < 0.05  # in bf16
