"""The Python module among NumPy, PyTorch and transformers, and its manual page."""

import json
import re
import runpy
import sys
import tracemalloc
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch

import judge
import tonsor
from harness.tensors import DTYPES
from harness.text import write_byte_tokenizer, write_random_text

ROOT = Path(__file__).parents[2]
SNIPPETS = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
UP = "model.layers.0.mlp.up_proj.weight"

pytestmark = pytest.mark.filterwarnings("ignore::tonsor.TonsorWarning")


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    """A tiny Llama, which is also in llama/ in the current folder."""
    monkeypatch.chdir(tmp_path)
    model = judge.random_model(vocab_size=256, tie_word_embeddings=True, num_hidden_layers=4)
    model.save_pretrained("llama")
    write_byte_tokenizer(Path("llama"))
    return model


def bits(tensor):
    flat = tensor.contiguous().reshape(-1).view(torch.uint8)
    return tensor.dtype, tensor.shape, flat.numpy().tobytes()


def assert_computes_as(folder, model):
    torch.testing.assert_close(judge.logits(folder), judge.logits_of(model), atol=1e-5, rtol=1e-5)


# ---- Reading ------------------------------------------------------------------------------------


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_goes_out_and_comes_back(name):
    dtype = getattr(torch, DTYPES[name].torch)
    codes = torch.randint(2 if name == "bool" else 256, (6, 40), dtype=torch.uint8).view(dtype)
    given = {"rows": codes, "columns": codes.T, "one": codes[2, 3], "none": codes[:0]}
    tonsor.save_update("update.safetensors", given)
    theirs, ours = (
        safetensors.torch.load_file("update.safetensors"),
        tonsor.open("update.safetensors"),
    )
    for key, tensor in given.items():
        assert bits(theirs[key]) == bits(ours[key].torch()) == bits(tensor)
        if hasattr(numpy, DTYPES[name].torch):
            assert bits(torch.from_numpy(numpy.asarray(ours[key]))) == bits(tensor)


def test_casts_are_pytorchs(model):
    up, wanted = tonsor.open("llama")[UP], model.state_dict()[UP]
    with torch.device("meta"):  # as while a model is being built
        assert bits(up.torch(torch.bfloat16)) == bits(wanted.bfloat16())
    assert bits(torch.from_numpy(up[4:9].numpy(numpy.float16))) == bits(wanted[4:9].half())
    assert up.numpy(float).dtype == numpy.float64


def test_numpy_says_how_to_get_bf16(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    tonsor.convert("llama", "half", dtype=torch.bfloat16)
    up = tonsor.open("half")[UP]
    with pytest.raises(TypeError, match=r"ml_dtypes.*dtype='f32'"):
        up.numpy()
    for array in (up.numpy("f32"), numpy.asarray(up, numpy.float32)):
        assert numpy.array_equal(array, model.state_dict()[UP].bfloat16().float())


def test_fp8_comes_as_codes_or_as_values():
    judge.random_model().save_pretrained("untied")
    tonsor.convert("untied", "fp8", dtype="fp8")
    stored = safetensors.torch.load_file("fp8/model.safetensors")
    name = "model.layers.1.mlp.up_proj.weight"
    (scale,) = (tensor for key, tensor in stored.items() if key.startswith(f"{name}_scale"))
    up = tonsor.open("fp8")[name]
    assert bits(up.torch()) == bits(stored[name])
    assert torch.equal(up.torch("f32"), stored[name].float() * scale.float())
    assert numpy.array_equal(numpy.asarray(up, "float32"), up.torch("f32"))


def test_arrays_are_not_copied_on_the_way_out_or_in():
    array = numpy.arange(1 << 22, dtype=numpy.float32).reshape(2048, 2048).T[::-1]
    tracemalloc.start()
    try:
        tonsor.save_update("update.pt", {"t": array})
        saving = tracemalloc.get_traced_memory()[1]
        read = tonsor.open("update.pt")["t"].numpy()
        reading = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert saving < 0.1 * array.nbytes < array.nbytes < reading < 1.1 * array.nbytes
    assert numpy.array_equal(read, array)


# ---- Saving -------------------------------------------------------------------------------------


def test_a_whole_state_dict_is_saved_and_stays_tied(model):
    judge.randomized(model, seed=1)
    tonsor.patch("llama", "out", model.state_dict(keep_vars=True))
    assert_computes_as("out", model)
    assert "lm_head.weight" not in safetensors.torch.load_file("out/model.safetensors")


def test_values_are_saved_and_not_their_representation():
    z = torch.tensor([1 + 2j, 3 - 4j])
    big_endian = numpy.array([1.5, -2], ">f4")
    given = {
        "conj": z.conj(),
        "neg": z.conj().imag,
        "swapped": big_endian,
        "wide": z.real.expand(2, 2),
    }
    tonsor.save_update("update.pt", given)
    saved = torch.load("update.pt", weights_only=True)
    assert {k: v.tolist() for k, v in saved.items()} == {k: v.tolist() for k, v in given.items()}


def test_a_config_takes_numbers_from_either_library():
    config = {"rope_theta": numpy.float32(500), "max_position_embeddings": torch.tensor(77)}
    tonsor.patch("llama", "out", config=config)
    saved = json.loads(Path("out/config.json").read_text())
    assert (saved["rope_theta"], saved["max_position_embeddings"]) == (500, 77)


def test_tensors_without_dense_values_are_refused():
    freed = torch.ones(8)[4:]
    freed.untyped_storage().resize_(0)  # as FSDP does
    for tensor in (freed, torch.ones(4, device="meta"), torch.eye(2).to_sparse()):
        with pytest.raises(TypeError, match="weight"):
            tonsor.save_update("update.pt", {"weight": tensor})


# ---- The example and the manual -----------------------------------------------------------------


def test_the_example(model, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["prune.py", "llama", "out"])
    runpy.run_path(ROOT / "examples/prune.py")
    assert "replaced 12 matrices" in capsys.readouterr().out
    for name, weight in model.state_dict().items():
        if ".mlp." in name:
            bound = weight.abs().kthvalue(weight.shape[1] // 4, keepdim=True).values
            weight[weight.abs() <= bound] = 0
    assert_computes_as("out", model)


def test_the_manuals_tour(model):
    write_random_text(Path("text.txt"), 1024)
    exec("".join(snippet for snippet in SNIPPETS if not snippet.startswith("# save_")), {})
    assert torch.equal(judge.load("halved").model.norm.weight, model.model.norm.weight / 2)
    tonsor.convert("narrow.pt", "narrow")
    for name, weight in model.state_dict().items():
        if "down_proj" in name:
            weight[:, 32:] = 0
    assert_computes_as("narrow", model)


def in_place_of(helper, **names):
    """Runs what the manual gives for one of LLM-Drop's helpers."""
    (snippet,) = (each for each in SNIPPETS if each.startswith(f"# {helper}("))
    names |= {"tonsor": tonsor, "source": "llama", "out": "out"}
    exec(snippet, names)
    return names


@pytest.fixture
def update(model):
    weights = model.state_dict().items()
    return {name: weight * (weight > 0) for name, weight in weights if "self_attn" in name}


def test_in_place_of_save_update_state_dict(update):
    in_place_of("save_update_state_dict", update=update)
    saved = torch.load("out/update_state_dict.pt", weights_only=True)
    torch.testing.assert_close(dict(saved), update, atol=0, rtol=0)


def test_in_place_of_save_sparse_model(model, update):
    report = in_place_of("save_sparse_model", update=update)["report"]
    model.load_state_dict(update, strict=False)
    assert_computes_as("out", model)
    assert Path("out/tokenizer.json").exists()
    blocks = model.model.layers.state_dict()
    for key, tensors in (("update_sparsity", update), ("sparsity", blocks)):
        values = torch.cat([tensor.flatten() for tensor in tensors.values()])
        assert report[key] == pytest.approx((values == 0).double().mean().item())


def test_in_place_of_save_block_dropped_config(model):
    in_place_of("save_block_dropped_config", dropped=torch.tensor([2, 0]))
    assert json.loads(Path("out/reserved_layers.json").read_text()) == [1, 3]
    assert json.loads(Path("out/layer_mapping.json").read_text()) == {"1": 0, "3": 1}
    assert_computes_as("out", judge.skipping(model, blocks=[0, 2]))


@pytest.mark.parametrize(
    ("target", "dropped", "skipped", "reserved"),
    [
        ("attn", [3, 1], {"attn": [1, 3]}, [0, 2]),
        ("mlp", [0], {"mlp": [0]}, [1, 2, 3]),
        ("all", [1, 6], {"attn": [1], "mlp": [2]}, [0, 2, 3, 4, 5, 7]),
        ("all", [4], {"mlp": [0]}, [0, 1, 2, 3, 5, 6, 7]),
    ],
)
def test_in_place_of_save_layer_dropped_config(model, target, dropped, skipped, reserved):
    in_place_of("save_layer_dropped_config", model=model, target=target, dropped=dropped)
    assert json.loads(Path("out/reserved_layers.json").read_text()) == reserved
    assert_computes_as("out", judge.skipping(model, **skipped))
