"""transformers must load what Tonsor packs, whole, and compute what Tonsor's values give.

GPTQ and AWQ, whose loader is slow to install, are in tests/producers.
"""

import contextlib
import sys
from pathlib import Path

import pytest
import torch

import judge
import packed_models as packed

FORM = "compressed-tensors"
FP8_JOBS = ["convert --dtype fp8", "quantize --type fp8"]


@pytest.fixture(scope="module")
def loader(tmp_path_factory):
    packages, scratch = Path(sys.prefix, FORM), tmp_path_factory.mktemp(FORM)
    with contextlib.closing(judge.OtherTransformers(packages, scratch)) as other:
        yield other


@pytest.fixture
def check(tonsor, loader):
    return lambda out: torch.testing.assert_close(
        loader.logits(out), packed.decoded_logits(tonsor, out), atol=2e-4, rtol=1e-4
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


@pytest.mark.parametrize("job", [*packed.JOBS, *packed.OTHER_BITS, *FP8_JOBS])
def test_jobs(tonsor, check, tmp_path, job):
    source = packed.save("llama", tmp_path / "in", torch.float32)
    check(packed.run(tonsor, job, source, tmp_path / "out", FORM))


def test_sublayers_that_are_dropped_once_packed(tonsor, check, tmp_path):
    source = packed.save("gpt_neox", tmp_path / "in", torch.float32)
    packed.run(tonsor, "convert --dtype w4a16", source, tmp_path / "whole", FORM)
    tonsor("drop", tmp_path / "whole", tmp_path / "out", "--attn", 1, "--mlp", 0)
    check(tmp_path / "out")
