"""The quantize command: its types, methods and options."""

import math
import signal

import pytest

from harness.families import FAMILIES
from harness.faults import send
from harness.llama import Llama, read_config, read_weights
from harness.program import codes, snapshot
from harness.quantize import BLOCKS
from harness.tensors import Tensor
from harness.text import write_byte_tokenizer

WHOLE_K_BLOCKS = {"intermediate_size": 256, "num_hidden_layers": 1}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_figures_are_the_files_in_every_family(run, source, family):
    kind = "w4a16 --format gptq" if family == "gpt2" else "w4a16"
    report = run(source(family), f"quantize --type {kind}")
    assert report["method"] == "gptq-search"


@pytest.mark.parametrize("family", ["llama", "mixtral", "gemma2", "phi3", "gpt_neox", "gpt2"])
def test_the_figures_are_the_files_in_gguf(tonsor, run, source, family):
    settings = {"sliding_window": 128} if family == "gemma2" else {}
    report = run(source(family, **settings), "quantize --type Q4_0")
    stored = tonsor.json("inspect", report["destination"])["dtypes"]
    assert set(report["quantized"]) == set(stored) - {"f32"}
    assert report["weight_bytes"] == sum(stored.values())
    assert report["bits_per_weight"] == 8 * report["weight_bytes"] / report["parameters"]


@pytest.mark.parametrize(
    "kind",
    [
        *(f"{kind} --pure" for kind in ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_xs", "q4_1")),
        "q8_0",
        "w2a16",
        "w3a16 --format gptq",
        "w4a16 --format awq",
        "w3a16_asym --pure --group-size 16",
        "w8a16",
        "fp8",
    ],
)
def test_calibration_beats_rounding_in_every_type(run, source, kind):
    model = source(**WHOLE_K_BLOCKS)
    rounded, best = (
        run(model, f"quantize --type {kind} {method}", name)
        for name, method in (("rounded", "--method rtn"), ("best", ""))
    )
    assert best["kl_divergence"] < rounded["kl_divergence"]


@pytest.mark.parametrize("method", ["awq", "awq --heal"])
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "mixtral"])
def test_factors_cancel_at_eight_bits(run, source, family, method):
    """They are folded into norms, biases and other matrices."""
    rounded = run(source(family), "quantize --type w8a16 --method rtn", "rounded")
    rescaled = run(source(family), f"quantize --type w8a16 --method {method}")
    assert rescaled["kl_divergence"] < 2 * rounded["kl_divergence"]


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2"])
def test_rescaled_norms_cancel_at_fewer_bits(run, source, family):
    model = source(family, sliding_window=128)
    rounded = run(model, "quantize --type q5_1 --pure --method rtn", "rounded")
    rescaled = run(model, "quantize --type q5_1 --pure --no-heal")
    assert rescaled["kl_divergence"] < 1.5 * rounded["kl_divergence"]


@pytest.mark.parametrize("family", ["gemma2", "gpt_neox", "mixtral"])
def test_gptq_beats_rounding_whatever_lies_between_the_matrices(run, source, family):
    rounded = run(source(family), "quantize --type w3a16 --method rtn", "rounded")
    best = run(source(family), "quantize --type w3a16 --method gptq")
    assert best["kl_divergence"] < rounded["kl_divergence"]


@pytest.mark.parametrize(("method", "changes"), [("rtn", False), ("gptq", False), ("awq", True)])
def test_which_methods_change_the_norms(run, source, tmp_path, method, changes):
    report = run(source(), f"quantize --type w4a16 --method {method}")
    assert not report["healed"]
    assert not {"lossy", "repacked"} & {each["code"] for each in report["findings"]}
    before, after = read_weights(source()), read_weights(tmp_path / "out")
    assert any(after[name] != before[name] for name in before if "norm" in name) == changes


@pytest.mark.parametrize("kind", ["q4_k --pure", "fp8"])
def test_rtn_is_what_convert_writes(tonsor, run, source, tmp_path, kind):
    report = run(source(**WHOLE_K_BLOCKS), f"quantize --type {kind} --method rtn")
    plain = tmp_path / f"plain{'.gguf' * kind.startswith('q')}"
    tonsor("convert", source(**WHOLE_K_BLOCKS), plain, "--dtype", *kind.split())
    assert not report["calibration"]["windows"]
    tonsor("diff", plain, report["destination"])


def test_a_saved_imatrix_gives_the_same_weights_again(tonsor, run, source, tmp_path):
    model, imatrix = source("mixtral"), tmp_path / "imatrix.gguf"
    gathered = run(model, f"quantize --type q4_0 --method imatrix --save-imatrix {imatrix}")
    read = run(model, f"quantize --type q4_0 --imatrix {imatrix}", "again")
    assert (gathered["imatrix"], read["method"]) == (str(imatrix), "imatrix")
    tonsor("diff", gathered["destination"], read["destination"])
    rounded = run(model, "quantize --type q4_0 --method rtn", "rounded")
    tonsor("diff", rounded["destination"], read["destination"], status=1)
    assert run(model, f"quantize --type w4a16 --imatrix {imatrix}")["method"] == "imatrix"


def test_the_imatrix_does_not_replace_a_file_or_lie_in_the_output(tonsor, source, text, tmp_path):
    words = ["quantize", source(), tmp_path / "out", "--type", "w4a16", *text.flags]
    (taken := tmp_path / "taken").write_text("mine")
    tonsor.refuses(*words, "--save-imatrix", taken, says="--force")
    tonsor.refuses(*words, "--save-imatrix", tmp_path / "out/imatrix", says="outside")
    tonsor.refuses(*words, "--save-imatrix", text.flags[1], "--force")
    assert snapshot(tmp_path) == {"taken": b"mine"}


def test_a_quantised_model_is_quantised_again(tonsor, run, source, tmp_path):
    tonsor("convert", source(), (first := tmp_path / "first.gguf"), "--dtype", "q8_0")
    assert run(first, "quantize --type q4_0")["quantized"]["q4_0"] > 0


def test_the_record_has_a_command_that_makes_it_again(tonsor, source, text, tmp_path):
    flags = ["--type", "W3A16", "--format", "gptq", "--group-size", 16, *text.flags[:-1]]
    report = tonsor.json("quantise", source(), tmp_path / "out", *flags)
    words = [tmp_path / "again" if word == "OUT" else word for word in report["command"].split()]
    tonsor(*words[1:])
    assert snapshot(tmp_path / "again") == snapshot(tmp_path / "out")
    assert read_config(tmp_path / "out")["quantization_config"]["bits"] == 3


def test_a_dry_run_gives_the_size(tonsor, run, source, text, tmp_path):
    flags = ["--type", "q4_0", "--dry-run", "--save-imatrix", tmp_path / "imatrix", *text.flags]
    planned = tonsor.json("quantize", source(), tmp_path / "out.gguf", *flags)
    assert not snapshot(tmp_path)
    assert planned["bits_per_weight"] == run(source(), "quantize --type q4_0")["bits_per_weight"]


def test_it_says_what_it_did(tonsor, source, text, tmp_path):
    words = ["quantize", source(), tmp_path / "out", "--type", "w4a16", "--method", "gptq"]
    said = tonsor(*words, *text.flags).stdout
    assert "21 matrices to w4a16 in groups of 32" in said
    assert "KL divergence" in said


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("", "--type w4a16"),
        ("--type f16", "tonsor convert"),
        ("--type iq2_xs", "iq2_xs"),
        ("--type w4a16 --dtype bf16", "leave out --dtype"),
        ("--type w4a16 --method wanda", "gptq"),
        ("--type q4_0", "hf layout"),
        ("--type w4a16 --method gptq --imatrix x", "no use for --imatrix"),
    ],
)
def test_options_that_do_not_go_together(tonsor, source, tmp_path, flags, says):
    tonsor.refuses("quantize", source(), tmp_path / "out", *flags.split(), code="usage", says=says)


@pytest.mark.parametrize("value", [math.nan, 1e30])
@pytest.mark.parametrize("method", ["rtn", "gptq-search --heal"])
def test_a_weight_that_no_scale_can_hold_is_refused(tonsor, text, tmp_path, value, method):
    llama, name = Llama(vocab_size=256, **BLOCKS), "model.layers.2.mlp.down_proj.weight"
    llama.tensors[name] = Tensor.of([value, *llama.tensors[name].values[1:]], shape=(64, 96))
    model, flags = write_byte_tokenizer(llama.save(tmp_path / "in")), ["--method", *method.split()]
    words = ["quantize", model, tmp_path / "out.gguf", "--type", "q4_0", *flags, *text.flags]
    tonsor.refuses(*words, code="overflow", says=name)
    assert not (tmp_path / "out.gguf").exists()


@pytest.mark.parametrize(
    ("family", "words", "step"),
    [
        ("llama", "quantize --type w3a16_asym --pure", "healing"),
        ("qwen3", "quantize --type q4_0 --to gguf --method awq", "cutting"),
        ("gpt_neox", "quantize --type q4_0 --to gguf --method gptq", "cutting"),
        ("mixtral", "quantize --type q4_0 --to gguf --method imatrix", "gathering"),
        ("llama", "shear --ffn 64 --dtype w4a16", "healing"),
    ],
)
def test_a_run_that_is_killed_resumes(faulty, source, text, tmp_path, family, words, step):
    command, *flags = words.split()
    kill = send(f"create=*/{step}.[01]", signal.SIGKILL, 3)

    def to(name):
        (tmp_path / name).mkdir(exist_ok=True)
        return [command, source(family), tmp_path / name / "out", *flags, *text.flags]

    faulty(kill, *to("killed"), status=-signal.SIGKILL)
    assert "resumed" in codes(faulty("", *to("killed"), threads=2).json, "note")
    faulty("", *to("whole"))
    assert snapshot(tmp_path / "killed") == snapshot(tmp_path / "whole")


@pytest.mark.parametrize(
    ("name", "kind", "fix"), [("out", "q4_0", ".gguf"), ("out.gguf", "w4a16", "q4_k_m")]
)
def test_a_type_of_another_layout_is_refused_with_a_fix(tonsor, source, tmp_path, name, kind, fix):
    tonsor.refuses("quantize", source(), tmp_path / name, "--type", kind, code="usage", says=fix)
