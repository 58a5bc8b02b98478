"""The real libraries check the quick suite's stand-ins for PyTorch and safetensors."""

import random

import pytest
import safetensors.torch
import torch

import judge
from harness.families import FAMILIES, NEWER, save_family
from harness.llama import Llama
from harness.tensors import DTYPES, Tensor, read_safetensors, write_safetensors
from harness.torchfile import View, read_torch, write_legacy_torch, write_torch

EVERY_DTYPE = {name: Tensor.random(random.Random(0), (3, 5), name) for name in DTYPES}


def real(tensors):
    return {
        name: torch.frombuffer(bytearray(t.data), dtype=getattr(torch, DTYPES[t.dtype].torch)).view(
            t.shape
        )
        for name, t in tensors.items()
    }


@pytest.mark.parametrize(
    ("write", "read", "real_write", "real_read"),
    [
        (write_torch, read_torch, torch.save, torch.load),
        (
            write_safetensors,
            read_safetensors,
            safetensors.torch.save_file,
            safetensors.torch.load_file,
        ),
    ],
)
def test_every_dtype_both_ways(tmp_path, write, read, real_write, real_read):
    judge.assert_same_bits(real_read(write(tmp_path / "ours", EVERY_DTYPE)), real(EVERY_DTYPE))
    real_write(real(EVERY_DTYPE), tmp_path / "real.file")
    assert read(tmp_path / "real.file") == EVERY_DTYPE


@pytest.mark.parametrize("write", [write_torch, write_legacy_torch])
def test_views_share_a_storage(tmp_path, write):
    storage = Tensor.of(range(24))
    view = View(storage, 2, (4, 3), (1, 6))
    loaded = torch.load(write(tmp_path / "views.pt", {"all": storage, "view": view}))
    judge.assert_same_bits(loaded, real({"all": storage, "view": view.contiguous()}))
    assert loaded["view"].data_ptr() == loaded["all"][2:].data_ptr()


@pytest.mark.parametrize(("form", "tied"), [("safetensors", True), ("bin", False)])
def test_the_tiny_llama_is_a_llama(tmp_path, assert_logits, form, tied):
    llama = Llama("bf16", tied=tied)
    model = judge.load(llama.save(tmp_path, form, shards=3))
    judge.assert_same_bits(model.state_dict(), real(llama.state_dict()))
    assert_logits(tmp_path, judge.logits_of(model.float()))


def test_both_judges_notice_a_missing_tensor(tmp_path, transformers4):
    llama = Llama()
    del llama.tensors["model.norm.weight"]
    for version in (judge, transformers4):
        with pytest.raises(AssertionError, match=r"model\.norm\.weight"):
            version.logits(llama.save(tmp_path))


@pytest.mark.parametrize("family", [*FAMILIES, *sorted(NEWER.keys() - {"baichuan"})])
def test_transformers_loads_each_family_whole(tmp_path, family):
    assert judge.load(save_family(family, tmp_path)).config.model_type == family
