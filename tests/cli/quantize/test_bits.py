"""quantize --bits: the types that it chooses, and the size that they come to."""

import math
import re
import signal

import pytest

from harness.faults import send
from harness.llama import Llama, read_config
from harness.program import codes, findings, snapshot
from harness.quantize import BLOCKS
from harness.tensors import Tensor
from harness.text import write_byte_tokenizer

NEARLY_256 = {"intermediate_size": 250, "n_inner": 250, "num_hidden_layers": 1}


@pytest.fixture
def fit(tonsor, text, tmp_path):
    """Holds the report to the budget and to the file, and returns it."""

    def to(model, bits, *flags, name="out.gguf"):
        out, flags = tmp_path / name, [*flags, *text.flags, "--no-sync", "--threads", 1]
        report = tonsor.json("quantize", model, out, "--bits", bits, *flags)
        stored = tonsor.json("inspect", out)["dtypes"]
        assert report["weight_bytes"] == sum(stored.values())
        assert report["bits_per_weight"] == 8 * report["weight_bytes"] / report["parameters_before"]
        assert report["bits_per_weight"] <= bits
        assert set(report["budget"]["shares"]) == set(stored) - {"f32"}
        divergence = text.divergence(tonsor, out, model)
        assert report["kl_divergence"] == pytest.approx(divergence, rel=1e-3, abs=1e-7)
        return report

    return to


def types_of(report):
    return {tensor["name"]: tensor["type"] for tensor in report["budget"]["tensors"]}


def said(report, code):
    return " ".join(each["message"] for each in findings(report, "note") if each["code"] == code)


@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("llama", ""),
        ("mixtral", "--method imatrix"),
        ("gemma2", "--method gptq"),
        ("phi3", "--method awq"),
        ("gpt_neox", "--method rtn"),
        ("gpt2", ""),
    ],
)
def test_the_budget_is_spent_and_kept(fit, source, family, method):
    settings = {"sliding_window": 128} if family == "gemma2" else {}
    bits = 8.5 if family == "gpt2" else 6.5  # whose positions stay in f32
    report = fit(source(family, **settings), bits, *method.split())
    assert report["bits_per_weight"] > 0.99 * bits
    assert "dequantized" not in codes(report, "warning")
    assert len(report["budget"]["shares"]) > 1
    assert "padded_ffn" not in report["budget"]  # from 96 channels, it would not pay
    assert sum(report["budget"]["shares"].values()) == pytest.approx(1)
    assert "multiple of 256" in said(report, "no-smaller")


def test_it_beats_a_mix_of_the_same_size(fit, run, source):
    mix = run(source(), "quantize --type q4_k_m --method imatrix", "mix")
    own = fit(source(), mix["bits_per_weight"], "--method", "imatrix")
    assert own["kl_divergence"] < mix["kl_divergence"]


@pytest.mark.parametrize("block", [0, 2])
def test_a_sensitive_matrix_gets_the_bits(fit, tmp_path, block):
    """The other blocks' MLPs are made to add next to nothing."""
    llama = Llama(vocab_size=256, **BLOCKS)
    names = [f"model.layers.{i}.mlp.down_proj.weight" for i in range(3)]
    for name in names:
        tensor, factor = llama.tensors[name], 8 if name == names[block] else 1 / 8
        llama.tensors[name] = Tensor.of([factor * v for v in tensor.values], shape=tensor.shape)
    types = types_of(fit(write_byte_tokenizer(llama.save(tmp_path / "in")), 6, "--method", "rtn"))
    assert "q4" not in types[names.pop(block)]
    assert all("q4" in types[name] for name in names)


def test_the_file_is_named_for_its_commonest_type(tonsor, fit, source, tmp_path):
    shares = fit(source(), 8.5, "--method", "rtn")["budget"]["shares"]
    assert max(shares, key=shares.get) == "q8_0"
    assert "Q8_0" in tonsor("inspect", tmp_path / "out.gguf").stdout


# ---- The range ----------------------------------------------------------------------------------


def test_too_few_bits_are_refused_with_the_range(tonsor, fit, source, text, tmp_path):
    words = ["quantize", source(), tmp_path / "out.gguf", *text.flags, "--bits"]
    refusal = tonsor(*words, 3, status=2).stderr
    assert "forecast" not in refusal
    assert not snapshot(tmp_path)
    least, most = map(float, re.search(r"from ([\d.]+) to ([\d.]+)", refusal).groups())
    tonsor.refuses(*words, least - 0.01, code="impossible")
    assert all("q4" in kind for kind in types_of(fit(source(), least, "--method", "rtn")).values())

    ample = fit(source(), most, "--method", "rtn", "--force")
    assert ample["budget"]["shares"] == {"q8_0": 1}
    assert not ample["calibration"]["windows"]


@pytest.mark.parametrize(
    ("name", "flags", "says"),
    [
        ("out.gguf", "--bits 5 --type q4_0", "--type"),
        ("out.gguf", "--bits 5 --dtype f16", "--dtype"),
        ("out.gguf", "--bits 5 --pure", "--pure"),
        ("out.gguf", "--bits 5 --group-size 32", "--group-size"),
        ("out.gguf", "--bits inf", "such as 4.3"),
        ("out.gguf", "--bits 4,3", "a number"),
        ("out.safetensors", "--bits 5", "layout"),
    ],
)
def test_options_that_do_not_go_with_it(tonsor, source, tmp_path, name, flags, says):
    tonsor.refuses("quantize", source(), tmp_path / name, *flags.split(), says=says)


def test_logits_that_are_not_finite_are_refused(tonsor, text, tmp_path):
    llama, name = Llama(vocab_size=256, **BLOCKS), "model.norm.weight"
    llama.tensors[name] = llama.tensors[name].with_value(0, math.nan)
    words = ["quantize", write_byte_tokenizer(llama.save(tmp_path / "in")), tmp_path / "out.gguf"]
    tonsor.refuses(*words, "--bits", 6, *text.flags, code="not-finite", says="doctor")


# ---- Padding ------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("family", "method"),
    [("llama", ""), ("phi3", "--method awq"), ("mixtral", "--method imatrix"), ("gpt2", "")],
)
def test_an_mlp_is_padded_where_that_pays(fit, source, family, method):
    report = fit(source(family, **NEARLY_256), 8 if family == "gpt2" else 6, *method.split())
    assert report["budget"]["padded_ffn"] == 256
    assert report["parameters"] > report["parameters_before"]
    assert "from 250 channels to 256" in said(report, "recast")


def test_padding_opens_the_way_to_fewer_bits(fit, source):
    """From 480 channels, which blocks of 32 would fit."""
    model = source(intermediate_size=480, num_hidden_layers=1)
    report = fit(model, 4.57, "--method", "rtn")
    assert report["budget"]["padded_ffn"] == 512
    assert types_of(report)["model.layers.0.mlp.down_proj.weight"] == "q2_k"


def test_an_imatrix_is_the_originals_whatever_the_padding(tonsor, fit, source, tmp_path):
    model, imatrix = source(**NEARLY_256), tmp_path / "imatrix.gguf"
    gathered = fit(model, 6, "--method", "imatrix", "--save-imatrix", imatrix)
    read = fit(model, 6, "--imatrix", imatrix, name="again.gguf")
    tonsor("diff", gathered["destination"], read["destination"])
    assert read["kl_divergence"] < fit(model, 6, "--method", "rtn", "--force")["kl_divergence"]


# ---- Sources ------------------------------------------------------------------------------------


def test_a_sparse_model_gets_only_types_that_hold_zero(tonsor, fit, source, tmp_path):
    assert "iq4_nl" in fit(source(), 5.2, "--method", "rtn")["budget"]["shares"]
    flags = ["--sparsity", "2:4", "--method", "magnitude", "--no-heal"]
    tonsor("prune", source(), (sparse := tmp_path / "sparse"), *flags, "--seq-len", 8)
    assert "iq4_nl" not in fit(sparse, 5.2, "--method", "rtn", "--force")["budget"]["shares"]


@pytest.mark.parametrize(("family", "bits"), [("llama", 7.5), ("gpt2", 10)])
def test_dropped_sublayers_get_the_fewest_bits(tonsor, fit, source, tmp_path, family, bits):
    tonsor("drop", source(family), (dropped := tmp_path / "dropped"), "--mlp", 1, "--compact")
    report = fit(dropped, bits, "--method", "rtn")
    assert all("q4" in kind for name, kind in types_of(report).items() if ".1.mlp." in name)
    tonsor("convert", report["destination"], (back := tmp_path / "back"))
    assert read_config(back)["drop_mlp_list"] == [1]


def test_biases_that_only_the_file_has_are_in_the_budget(fit, source):
    report = fit(source("qwen2", head_dim=8, sliding_window=128), 7.5, "--method", "rtn")
    assert "the Llama that computes the same" in said(report, "recast")


def test_a_source_keeps_the_type_that_costs_it_nothing(tonsor, fit, source, tmp_path):
    tonsor("convert", source(), (first := tmp_path / "first.gguf"), "--dtype", "q5_0", "--pure")
    again, fresh = (fit(model, 6, "--method", "rtn", "--force") for model in (first, source()))
    assert again["budget"]["shares"]["q5_0"] > 0.9
    assert again["kl_divergence"] < fresh["kl_divergence"] / 10


# ---- Folders ------------------------------------------------------------------------------------


def test_a_folder_gets_the_best_scheme_that_fits(tonsor, run, source, tmp_path):
    sizes = {
        kind: run(source(), f"quantize --type {kind} --method rtn --force")["bits_per_weight"]
        for kind in ("w4a16 --group-size 32", "w4a16 --group-size -1")
    }
    for kind, bits in sizes.items():
        report = run(source(), f"quantize --bits {bits} --method rtn --force")
        assert report["bits_per_weight"] == bits
        assert f"--type {kind}" in said(report, "assumed")
    fewer = run(source(), f"quantize --bits {min(sizes.values()) - 0.01} --force --format gptq")
    assert read_config(tmp_path / "out")["quantization_config"]["bits"] == int(fewer["type"][1])
    words = ["quantize", source(), tmp_path / "no", "--bits", 3]
    tonsor.refuses(*words, code="impossible", says=".gguf")


# ---- Again --------------------------------------------------------------------------------------


def test_the_recorded_command_makes_it_again(tonsor, fit, source, tmp_path):
    report = fit(source(**NEARLY_256), 6.0123456789)
    again = tmp_path / "again.gguf"
    tonsor(*(again if word == "OUT" else word for word in report["command"].split()[1:]))
    assert again.read_bytes() == (tmp_path / "out.gguf").read_bytes()


def test_a_dry_run_gives_the_size_and_counts_the_measuring(tonsor, fit, source, text, tmp_path):
    words = ["quantize", source(), tmp_path / "out.gguf", "--method", "rtn", "--dry-run"]
    planned, mix = (tonsor.json(*words, *text.flags, *f) for f in (["--bits=6"], ["--type=q4_0"]))
    assert not snapshot(tmp_path)
    assert planned["calibration"]["windows"] > mix["calibration"]["windows"]
    assert planned["forecast"]["memory_bytes"] > mix["forecast"]["memory_bytes"]
    assert planned["bytes"] == pytest.approx(fit(source(), 6, "--method=rtn")["bytes"], rel=0.01)


def test_a_run_that_is_killed_while_measuring_resumes(faulty, source, text, tmp_path):
    def to(name):
        return ["quantize", source("mixtral"), tmp_path / name, "--bits", 6, *text.flags]

    kill = send("create=*/probing.[01]", signal.SIGKILL, 3)
    faulty(kill, *to("killed.gguf"), status=-signal.SIGKILL)
    resumed, whole = (
        faulty("", *to("killed.gguf"), threads=2).json,
        faulty("", *to("whole.gguf")).json,
    )
    assert "probing" in said(resumed, "resumed")
    assert resumed["budget"] == whole["budget"]
    assert (tmp_path / "killed.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()
