"""Adapters, placeholders, archives and other things that are no whole model."""

import bz2
import gzip
import json
import lzma
import random
import tarfile
import zipfile

import pytest

from harness.doctor import (
    UP,
    Encoder,
    finding,
    healthy,
)
from harness.llama import Llama
from harness.tensors import Tensor, write_safetensors
from harness.torchfile import write_torch


def lora(prefix="base_model.model."):
    module = prefix + UP.removesuffix(".weight")
    shapes = {"lora_A": (2, 48), "lora_B": (56, 2)}
    return {f"{module}.{k}.weight": Tensor.random(random.Random(0), s) for k, s in shapes.items()}


@pytest.mark.parametrize("name", ["adapter_model.safetensors", "model.safetensors", "lora.bin"])
def test_an_adapter(broken, tmp_path, name):
    (write_torch if name.endswith(".bin") else write_safetensors)(tmp_path / name, lora())
    config = {"peft_type": "LORA", "base_model_name_or_path": "acme/base"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    for source in (tmp_path, tmp_path / name):
        broken(source, "adapter", "LoRA", "tonsor patch acme/base")


def test_an_adapter_that_lost_its_config(tonsor, broken, folder, tmp_path):
    write_safetensors(folder / "model.safetensors", lora())
    broken(folder, "adapter", "LoRA", "tonsor patch BASE")
    report = tonsor.json("inspect", write_safetensors(tmp_path / "x.safetensors", lora()))
    finding(report, "warning", "adapter", "tonsor patch BASE")


def test_a_model_saved_with_its_adapter_unmerged(broken, llama, tmp_path):
    llama.tensors[UP.replace("weight", "base_layer.weight")] = llama.tensors.pop(UP)
    llama.tensors |= lora("")
    broken(llama.save(tmp_path / "llama"), "adapter", "merge_and_unload")


@pytest.mark.parametrize("model", [Llama, Encoder])
def test_zero_3_placeholders(broken, tmp_path, model):
    model = model()
    model.tensors |= {k: Tensor.of([]) for k, t in model.tensors.items() if len(t.shape) == 2}
    broken(model.save(tmp_path / "run"), "placeholder", "ZeRO-3", "global_step")


def test_composer_weights_with_no_config(tonsor, llama, tmp_path, out):
    path = write_torch(tmp_path / "state_dict.pt", llama.composer_state_dict())
    says = ("3 layers", "attention heads", "--like", "--set")
    finding(tonsor.json("doctor", path), "warning", "no-config", *says)
    tonsor.refuses("convert", path, out, code="no-config", says=says)


def test_fp8_codes_with_no_scales(tonsor, broken, llama, tmp_path, out):
    llama.tensors[UP] = Tensor("f8_e4m3", (56, 48), b"\x38" * 56 * 48)
    broken(llama.save(tmp_path / "llama"), "no-scales", UP, "plain cast")
    llama.config["model_type"] = "unheard_of"
    folder = llama.save(tmp_path / "other")
    finding(tonsor.json("doctor", folder, status=1), "error", "no-scales", UP, "plain cast")
    tonsor.refuses("convert", folder, out, "--dtype", "bf16", code="no-scales")
    llama.tensors[f"{UP}_scale_inv"] = Tensor.of([0.5], shape=(1, 1))
    llama.config["quantization_config"] = {"quant_method": "fp8"}
    healthy(tonsor, llama.save(folder))


def test_fp8_codes_that_the_config_does_not_mention(tonsor, folder, out):
    tonsor("convert", folder, out, "--dtype", "fp8")
    (out / "config.json").write_bytes((folder / "config.json").read_bytes())
    finding(tonsor.json("doctor", out, status=None), "warning", "config-mismatch", "FP8 codes")


@pytest.mark.parametrize("configured", [True, False])
def test_quantised_weights(tonsor, opens, llama, tmp_path, configured):
    del llama.tensors[UP]
    llama.tensors[UP.replace("weight", "qweight")] = Tensor.of(range(336), "i32", (6, 56))
    if configured:
        llama.config["quantization_config"] = {"quant_method": "gptq", "format": "bitblas"}
    folder, says = llama.save(tmp_path / "llama"), "bitblas" if configured else "GPTQ"
    finding(opens(folder), "note", "quantized", says)
    for flags in (("--dtype", "f16"), ("--to", "meta"), ("--to", "composer")):
        tonsor.refuses("convert", folder, tmp_path / "cast", *flags, code="quantized", says=says)


@pytest.mark.parametrize(
    ("name", "pack", "says"),
    [
        ("x.pt.gz", gzip.compress, "gunzip"),
        ("x.pt.bz2", bz2.compress, "bunzip2"),
        ("x.safetensors.xz", lzma.compress, "unxz"),
        ("x.tar", tarfile.TarFile, "tar -xf"),
        ("x.zip", zipfile.ZipFile, "unzip"),
    ],
)
def test_an_archive(broken, folder, tmp_path, name, pack, says):
    (tmp_path / "download").mkdir()
    path, weights = tmp_path / "download" / name, folder / "model.safetensors"
    if isinstance(pack, type):
        with pack(path, "w") as archive:
            (archive.add if name.endswith("tar") else archive.write)(weights, "model.safetensors")
    else:
        path.write_bytes(pack(weights.read_bytes()[:999]))
    for source in (path, path.parent):
        broken(source, "archive", name, says)


@pytest.mark.parametrize(
    ("name", "start", "says"),
    [
        ("tf_model.h5", b"\x89HDF\r\n\x1a\n", "TensorFlow"),
        ("model.onnx", b"\x08\x07\x12\x07pytorch", "ONNX"),
        ("flax_model.msgpack", b"\x82\xabtransformer", "Flax"),
        ("ggml-model.bin", b"tjgg\x03\0\0\0", "GGML"),
        ("model.pkl", b"\x80\x04\x95", "pickle"),
    ],
)
def test_a_format_that_tonsor_does_not_read(broken, folder, name, start, says):
    (folder / "model.safetensors").unlink()
    (folder / name).write_bytes(start + b"\xaa" * 900)
    assert broken(folder, "unsupported", name, says)["fix"]
