"""Reading tensors and saving replacements, in plain bytes."""

import gc
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tonsor
from harness.llama import Llama, read_config, read_weights
from harness.tensors import Tensor, write_safetensors

pytestmark = pytest.mark.usefixtures("_workplace")

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.filterwarnings("ignore:.*no tokenizer.model")
@pytest.mark.parametrize("layout", [{"to": "hf-bin"}, {"mp": 2}])
def test_any_layout_reads_as_hugging_faces(llama, layout):
    tonsor.convert("llama", "other", **layout)
    with tonsor.open(Path("other")) as model:
        assert model.config["num_key_value_heads"] == 2
        read = {name: Tensor(t.dtype, t.shape, t.read()) for name, t in model.items()}
        assert read == llama.tensors
        assert "nothing" not in model


def test_rows_and_casts(llama):
    up, wanted = tonsor.open("llama")[UP], llama.tensors[UP]
    assert up[3:9].read() == wanted.rows(range(3, 9)).data
    assert up[50:][-1].read("bfloat16") == wanted.rows([55]).to("bf16").data
    assert up[2][5].read("f64") == Tensor.of([wanted.values[2 * 48 + 5]], "f64").data
    assert (up[2].shape, up[2].nbytes, up[2][5].shape) == ((48,), 192, ())
    assert (up[9:3].shape, up[9:3].read(), up[99:][:].read()) == ((0, 48), b"", b"")
    for index in (56, -57, slice(None, None, 2), (slice(None), 3), [1, 2]):
        with pytest.raises(IndexError):
            up[index]
    with pytest.raises(TypeError, match="not to i8"):
        up.read("int8")


def test_threads_read_a_tensor_of_several_pieces():
    rows, columns = 2500, 1001
    data = random.Random(0).randbytes(rows * columns * 2)
    write_safetensors(Path("big.safetensors"), {"t": Tensor("i16", (rows, columns), data)})
    tensor = tonsor.open("big.safetensors", threads=3)["t"]
    with ThreadPoolExecutor() as pool:
        same = pool.map(lambda row: tensor[row:].read() == data[row * columns * 2 :], range(4))
    assert list(same) == [True] * 4


def test_files_stay_open_for_a_tensor_and_no_longer(llama):
    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    gc.collect()
    before = descriptors()
    up = tonsor.open("llama")[UP]
    assert descriptors() > before
    assert up.read() == llama.tensors[UP].data
    del up
    assert descriptors() == before

    with tonsor.open("llama") as model:
        up = model[UP]
        with pytest.raises(TypeError, match="pickle"):  # It would hold an address.
            pickle.dumps(model)
    assert descriptors() == before
    with pytest.raises(ValueError, match="closed"):
        up.read()


def test_a_file_that_shrinks_is_an_error():
    model = tonsor.open("llama")
    os.truncate("llama/model.safetensors", 8)
    with pytest.raises(tonsor.Error, match=r"model\.safetensors"):
        model[UP].read()


def test_saving_replaces_tensors_and_keeps_the_rest(llama):
    donor = Llama(vocab_size=256, seed=1)
    given = {name: t for name, t in tonsor.open(donor.save(Path("donor"))).items() if "mlp" in name}
    assert tonsor.open("llama").save("out", given)["replaced"] == 9
    assert read_weights(Path("out")) == llama.tensors | {n: donor.tensors[n] for n in given}
    assert Path("out/tokenizer.json").read_bytes() == Path("llama/tokenizer.json").read_bytes()


def test_saving_keeps_how_the_source_was_opened():
    tonsor.open("llama", set={"rope_theta": 5e5}).save("out", dtype="f16")
    assert read_config(Path("out"))["rope_theta"] == 5e5
    assert read_weights(Path("out"))[UP].dtype == "f16"


def test_saving_keeps_changes_to_the_config():
    model = tonsor.open("llama")
    model.config.update(rope_theta=5e5, rms_norm_eps=0.5, notes=["cut"])
    with pytest.warns(tonsor.TonsorWarning, match="notes is not a key"):
        model.save("out", config={"rms_norm_eps": 0.25})
    changed = {"rope_theta": 5e5, "rms_norm_eps": 0.25, "notes": ["cut"]}
    assert read_config(Path("out")) == read_config(Path("llama")) | changed


@pytest.mark.parametrize("donor", ["repeated.pt", "llama"])
def test_saving_a_config_with_kv_heads_as_they_were_read(llama, donor):
    tonsor.convert("llama", "repeated.pt", to="composer")
    model = tonsor.open("repeated.pt")
    assert model.config["num_key_value_heads"] == 6
    model.config["rope_theta"] = 5e5
    model.save("out", tonsor.open(donor))
    assert read_weights(Path("out")) == llama.tensors
    config = read_config(Path("out"))
    assert (config["num_key_value_heads"], config["rope_theta"]) == (2, 5e5)


def test_a_checkpoint_is_itself_and_no_other():
    model = tonsor.open("llama")
    assert [model].count(model) == {model: 1}[model] == 1
    assert model == model != tonsor.open("llama")


def test_a_class_can_be_set():
    config = tonsor.open("llama", set={"model_class": "MistralForCausalLM"}).config
    assert config["model_type"] == "mistral"


def test_saving_after_a_change_of_folder(llama):
    model = tonsor.open("llama", tokenizer="llama/tokenizer.json")
    os.chdir(Llama(vocab_size=256, seed=1).save(Path("elsewhere/llama")).parent)
    model.save("out")
    assert read_weights(Path("out")) == llama.tensors


def test_removing_tensors_needs_a_config_that_agrees(llama):
    model = tonsor.open("llama")
    last = dict.fromkeys(name for name in model if ".layers.2." in name)
    with pytest.raises(tonsor.Error, match="change the config and the tensors alike"):
        model.save("out", last)
    model.save("out", last, config={"num_hidden_layers": 2})
    assert read_weights(Path("out")).keys() == llama.tensors.keys() - last.keys()
    assert read_config(Path("out"))["num_hidden_layers"] == 2


def test_each_tensor_that_does_not_fit_is_named():
    model = tonsor.open("llama")
    with pytest.raises(tonsor.Error) as raised:
        model.save("out", {UP: model[UP][:5], UP + "s": model[UP]})
    assert {f.code for f in raised.value.findings} == {"shape-mismatch", "unknown-tensor"}
    with pytest.raises(TypeError, match=f"{UP} is of type list"):
        model.save("out", {UP: [1.0]})
    assert not Path("out").exists()
