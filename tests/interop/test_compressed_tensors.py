"""transformers must load what Tonsor packs, whole, and compute what Tonsor's values give.

GPTQ and AWQ, whose loader is slow to install, are in tests/producers.
"""

import contextlib
import sys
from pathlib import Path

import pytest
import torch

import judge
import newer_families
import packed_models as packed

FORM = "compressed-tensors"
FP8_JOBS = ["convert --dtype fp8", "quantize --type fp8"]
NEWER = ["deepseek_v3", "qwen3_next", "qwen3_5_moe_text", "gemma4_text", "opt-350m", "gpt_oss"]
NEWER += ["gemma4_text-moe", "gemma3", "llava", "qwen2_5_vl", "qwen3_5_moe", "llama4"]


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    packages, scratch = Path(sys.prefix, FORM), tmp_path_factory.mktemp(FORM)
    with contextlib.closing(judge.OtherTransformers(packages, scratch)) as other:
        yield other


@pytest.fixture
def check(tonsor, loader):
    return lambda out: torch.testing.assert_close(
        loader.logits(out, judge.kind_of(out)),
        packed.decoded_logits(tonsor, out),
        atol=2e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize("family", judge.FAMILIES)
def test_families(tonsor, check, tmp_path, family):
    source, out = packed.save(family, tmp_path / "in", torch.float32), tmp_path / "out"
    if family == "gpt2":
        tonsor.refuses("convert", source, out, "--dtype", "w4a16", says="--format gptq")
        return
    check(packed.run(tonsor, "convert --dtype w4a16 --pure", source, out, FORM))
    if family == "mixtral":
        for flags in (["w4a16_asym"], ["w4a16", "--format", "gptq"]):
            tonsor.refuses("convert", source, tmp_path / "no", "--dtype", *flags, says="experts")


@pytest.mark.parametrize("name", NEWER)
def test_newer_families(tonsor, check, tmp_path, name):
    source, out = newer_families.saved(tmp_path / "in", name), tmp_path / "out"
    flags = ["--dtype", "w8a16", "--group-size", -1]
    if name in ("gpt_oss", "gemma4_text-moe"):
        tonsor.refuses("convert", source, out, *flags, says="stacks its experts")
        return
    tonsor("convert", source, out, *flags)
    check(out)
    found, wanted = (judge.load(tmp_path / name).state_dict() for name in ("dense", "in"))
    torch.testing.assert_close(found, wanted, atol=0.01, rtol=0)


def test_llama_4_in_fp8(tonsor, check, tmp_path):
    source = newer_families.saved(tmp_path / "in", "llama4_text")
    tonsor("convert", source, tmp_path / "out", "--dtype", "fp8", "--format", FORM)
    check(tmp_path / "out")


@pytest.mark.parametrize("job", [*packed.JOBS, *packed.OTHER_BITS, *FP8_JOBS])
def test_jobs(tonsor, check, tmp_path, job):
    source = packed.save("llama", tmp_path / "in", torch.float32)
    check(packed.run(tonsor, job, source, tmp_path / "out", FORM))


def test_sublayers_that_are_dropped_once_packed(tonsor, check, tmp_path):
    source = packed.save("gpt_neox", tmp_path / "in", torch.float32)
    packed.run(tonsor, "convert --dtype w4a16", source, tmp_path / "whole", FORM)
    tonsor("drop", tmp_path / "whole", tmp_path / "out", "--attn", 1, "--mlp", 0)
    check(tmp_path / "out")
