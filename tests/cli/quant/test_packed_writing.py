"""Rounding to compressed-tensors, GPTQ and AWQ, and repacking among them and for GGUF."""

import json
import math

import pytest

from harness.llama import CONFIG, Llama, read_config, read_weights, shapes
from harness.packed import KEYS, SIZES, fixture, integers, llama_with, rows_of
from harness.program import codes, snapshot
from harness.quantize import Text
from harness.tensors import write_sparse_safetensors
from harness.text import write_byte_tokenizer

FORMATS = ["compressed-tensors", "gptq", "awq"]
DOWN = "model.layers.0.mlp.down_proj"


def tiny(**settings):
    return Llama("f16", **SIZES | {"num_hidden_layers": 1, "vocab_size": 256} | settings)


@pytest.fixture
def folder(tmp_path):
    return write_byte_tokenizer(tiny().save(tmp_path / "llama"))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def settings_of(folder):
    return read_config(folder)["quantization_config"]


@pytest.mark.parametrize(
    ("form", "kind", "size"),
    [
        *((form, "w4a16", 32) for form in FORMATS),
        ("awq", "w4a16", -1),
        *((form, kind, 64) for form in FORMATS[:2] for kind in ("w2a16", "W3A16_ASYM", "w8a16")),
    ],
)
def test_each_weight_gets_the_nearest_code(tonsor, folder, tmp_path, out, form, kind, size):
    report = tonsor.json(
        "convert", folder, out, "--dtype", kind, "--format", form, "--group-size", size
    )
    assert codes(report, "warning") == ["cannot-express"] * (size < 0) + ["lossy"]
    tonsor("convert", out, tmp_path / "dense", "--dtype", "f32")
    weight, decoded = (
        read_weights(each)[f"{DOWN}.weight"] for each in (folder, tmp_path / "dense")
    )
    found = integers(read_weights(out), settings_of(out), DOWN, weight.shape)
    top, size = 2 ** int(kind[1]) - 1, size if size > 0 else 128
    for row, values, row_codes, scales, zeros in zip(rows_of(weight), rows_of(decoded), *found):
        for i, (wanted, value, code) in enumerate(zip(row, values, row_codes)):
            scale, zero = scales[i // size], zeros[i // size]
            assert value == scale * (code - zero)
            assert abs(min(max(wanted / scale + zero, 0), top) - code) <= 0.5001
            assert abs(wanted - value) <= abs(scale) * 1.1  # the grid spans the group,
        assert min(row_codes) <= 1 or max(row_codes) >= top - 1  # and no more


@pytest.mark.parametrize("form", FORMATS)
def test_bytes_do_not_depend_on_threads_or_kernels(tonsor, folder, tmp_path, out, form):
    flags = ["--dtype", "w4a16", "--format", form]
    tonsor("convert", folder, out, *flags, "--threads", 3)
    tonsor(
        "convert",
        folder,
        tmp_path / "slow",
        *flags,
        "--threads",
        1,
        env={"TONSOR_KERNELS": "scalar"},
    )
    assert snapshot(out) == snapshot(tmp_path / "slow")


def test_the_default_group_fits_the_widths(tonsor, folder, out):
    assert "assumed" in codes(tonsor.json("convert", folder, out, "--dtype", "w4a16"), "note")
    assert settings_of(out)["config_groups"]["group_0"]["weights"]["group_size"] == 64
    assert settings_of(out)["ignore"] == ["lm_head"]
    flags = ["--dtype", "w4a16", "--group-size", 128, "--force"]
    tonsor.refuses("convert", folder, out, *flags, code="cannot-express", says="--group-size 64")


@pytest.mark.parametrize("form", FORMATS)
def test_a_width_that_no_group_fits_stays_in_floats(tonsor, tmp_path, out, form):
    source = tiny(intermediate_size=40).save(tmp_path / "in")
    report = tonsor.json("convert", source, out, "--dtype", "w4a16", "--format", form)
    assert "no-smaller" in codes(report, "warning")
    assert read_weights(out)[f"{DOWN}.weight"] == read_weights(source)[f"{DOWN}.weight"]
    assert ("down_proj" in json.dumps(settings_of(out))) == (form != "gptq")
    assert ("up_proj" in json.dumps(settings_of(out))) == (form == "gptq")


def test_pure_takes_the_head_too(tonsor, folder, out):
    tonsor("convert", folder, out, "--dtype", "w4a16", "--pure")
    assert "lm_head.weight_packed" in read_weights(out)
    assert settings_of(out)["config_groups"]["group_0"]["targets"] == ["Linear", "lm_head"]


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--dtype w8a16 --format awq", "only 4 bits"),
        ("--dtype w4a16 --format gptq --group-size 48", "power of two"),
        ("--dtype w4a16 --format gptq --pure", "--pure"),
        ("--dtype w4a16 --format exl2", "exl2"),
        ("--dtype w4a16 --format gguf", "gguf"),
        ("--dtype w4a16 --to meta", "meta"),
        ("--dtype w5a16", "w4a16"),
        ("--dtype bf16 --format gptq", "bf16"),
        ("--dtype fp8 --format awq", "fp8"),
        ("--dtype fp8 --group-size 32", "--group-size"),
        ("--format gptq", "--dtype w4a16"),
        ("--format gguf --to hf", "--format"),
    ],
)
def test_options_that_do_not_go_together(refused, folder, flags, says):
    refused(folder, *flags.split(), code="usage", says=says)


def test_what_has_no_codes(tonsor, tmp_path, out):
    flags = ["--dtype", "w4a16"]
    source = tiny(model_type="novel").save(tmp_path / "novel")
    tonsor.refuses("convert", source, out, *flags, code="cannot-express", says="novel")
    llama = Llama("bf16", **SIZES, num_hidden_layers=1)
    for value, code in ((math.nan, "not-finite"), (-math.inf, "not-finite"), (1e9, "overflow")):
        llama.tensors[f"{DOWN}.weight"] = llama.tensors[f"{DOWN}.weight"].with_value(300, value)
        source = llama.save(tmp_path / "in")
        tonsor.refuses("convert", source, out, *flags, "--format", "gptq", code=code, says=DOWN)


@pytest.mark.parametrize("kind", ["w4a16", "w4a16_asym"])
def test_repacking_loses_nothing(tonsor, folder, tmp_path, kind):
    source = tmp_path / "0"
    tonsor("convert", folder, source, "--dtype", kind, "--group-size", 32)
    steps = ["gptq", "awq", "compressed-tensors", "awq", "gptq", "compressed-tensors"]
    for step, form in enumerate(steps, 1):
        report = tonsor.json(
            "convert", tmp_path / str(step - 1), tmp_path / str(step), "--format", form
        )
        assert [each["code"] for each in report["findings"]] == ["repacked"]
        tonsor("diff", source, tmp_path / str(step))
    assert read_weights(tmp_path / "6") == read_weights(source)


@pytest.mark.parametrize("case", ["gptq-4", "gptq-3", "gptq-2", "awq", "ct-4", "ct-3-zero-points"])
def test_the_producers_bytes_are_written(tonsor, tmp_path, out, case):
    """By way of another format, so that they are made anew."""
    made, middle = fixture(case), tmp_path / "middle"
    own = made.config["quantization_config"]["quant_method"]
    other = "gptq" if own == "compressed-tensors" else "compressed-tensors"
    tonsor("convert", llama_with(case).save(tmp_path / "in"), middle, "--format", other)
    tonsor("convert", middle, out, "--format", own)
    found = {name: t for name, t in read_weights(out).items() if name.startswith(KEYS)}
    assert {name: t.values for name, t in found.items()} == {
        name: t.values for name, t in made.tensors.items()
    }


def test_a_zero_point_of_0_takes_gptq_v2(tonsor, tmp_path, out):
    llama = llama_with("awq")
    llama.tensors[f"{KEYS}.qzeros"] = llama.tensors[f"{KEYS}.qzeros"].with_value(0, 0x77777770)
    tonsor("convert", llama.save(tmp_path / "in"), out, "--format", "gptq")
    assert settings_of(out)["checkpoint_format"] == "gptq_v2"
    differences = tonsor.json("diff", tmp_path / "in", out, status=1)["differences"]
    assert f"{KEYS}.weight" not in [each["name"] for each in differences]


@pytest.mark.parametrize(
    ("case", "flags", "says"),
    [
        ("gptq-4-desc_act", [], "desc_act"),
        ("gptq-3", [], "3 bits"),
        ("gptq-4", ["--group-size", 64], "32 inputs"),
        ("bnb-nf4", [], "bitsandbytes"),
    ],
)
def test_requantising_is_said(tonsor, tmp_path, out, case, flags, says):
    done = tonsor(
        "convert", llama_with(case).save(tmp_path / "in"), out, "--dtype", "w4a16", *flags
    )
    assert "a second time" in done.stderr
    assert says in done.stderr


@pytest.mark.parametrize(
    ("kind", "flags", "blocks"),
    [
        ("w4a16", ["--dtype", "q4_0"], "q4_0"),
        ("w3a16_asym", [], "q4_0"),
        ("w4a16_asym", [], "q5_0"),
        ("w8a16", [], "q8_0"),
    ],
)
def test_repacking_for_gguf(tonsor, folder, tmp_path, out, kind, flags, blocks):
    gguf = tmp_path / "out.gguf"
    tonsor("convert", folder, out, "--dtype", kind, "--format", "gptq")
    report = tonsor.json("convert", out, gguf, *flags)
    assert "repacked" in codes(report, "note")
    assert "lossy" not in codes(report, "warning")
    assert blocks in tonsor.json("inspect", gguf)["dtypes"]
    differences = tonsor.json("diff", out, gguf, status=None)["differences"]
    assert not [each for each in differences if "layers" in each["name"]]


def test_fp8_as_compressed_tensors(tonsor, folder, tmp_path, out):
    tonsor("convert", folder, out, "--dtype", "fp8", "--format", "compressed-tensors")
    tonsor("convert", folder, tmp_path / "fbgemm", "--dtype", "fp8")
    assert settings_of(out)["format"] == "float-quantized"
    assert read_weights(out) == read_weights(tmp_path / "fbgemm")


@pytest.mark.parametrize("form", [None, "compressed-tensors"])
def test_a_cut_in_fp8_has_its_config(tonsor, folder, tmp_path, out, form):
    flags = ["--format", form] if form else []
    tonsor("convert", folder, tmp_path / "rounded", "--dtype", "fp8", *flags)
    tonsor("quantize", folder, out, "--type", "fp8", *flags, *Text(tmp_path).flags)
    assert settings_of(out) == settings_of(tmp_path / "rounded")


def test_memory_does_not_grow_with_a_matrix(tonsor, tmp_path, out):
    sizes = {"hidden_size": 4096, "intermediate_size": 8192, "num_attention_heads": 32}
    config, source = CONFIG | sizes | {"num_hidden_layers": 1}, tmp_path / "in"
    source.mkdir()
    (source / "config.json").write_text(json.dumps(config))
    layout = {name: ("f16", shape) for name, shape in shapes(config).items()}
    write_sparse_safetensors(source / "model.safetensors", layout)
    flags = ["--threads", 12, "--no-sync"]
    assert (
        tonsor.peak_mib("convert", source, out, "--dtype", "w4a16", "--format", "awq", *flags) < 64
    )
    assert tonsor.peak_mib("diff", out, source, "--threads", 2) < 64
