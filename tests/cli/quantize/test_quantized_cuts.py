"""Cuts whose output is quantised, and quantising models that were cut."""

import re
from pathlib import Path

import pytest

from harness.doctor import finding
from harness.llama import read_config, read_weights
from harness.program import codes

WHOLE_K_BLOCKS = {"intermediate_size": 256, "num_hidden_layers": 1}


@pytest.mark.parametrize(
    ("family", "words"),
    [
        ("llama", "drop --count 1 --dtype q4_0"),
        ("llama", "drop --blocks 0 --heal --dtype q8_0"),
        ("llama", "drop --blocks 1 --dtype w4a16"),
        ("llama", "drop --attn 0 --mlp 2 --heal --dtype q4_1"),
        ("llama", "drop --attn 1 --heal --compact --dtype w4a16"),
        ("llama", "prune --sparsity 0.5 --include q_proj --dtype fp8"),
        ("llama", "shear --heads 2 --kv-heads 1 --ffn 64 --dtype w4a16_asym"),
        ("llama", "shear --ffn 32 --no-heal --dtype q5_0"),
        ("qwen3", "shear --hidden 32 --layers 2 --dtype q4_0"),
        ("phi3", "shear --ffn 64 --dtype q4_0"),
        ("mixtral", "shear --ffn 64 --dtype q4_0"),
        ("gpt2", "shear --ffn 64 --dtype q4_0"),
        ("gpt2", "shear --ffn 64 --dtype w4a16 --format gptq"),
    ],
)
def test_a_cut_is_judged_as_it_is_written(run, source, family, words):
    report = run(source(family), words)
    assert report["quantized"]
    assert report["weight_bytes"] < report["weight_bytes_before"]


def test_the_mix_goes_by_the_blocks_that_are_left(tonsor, run, source, tmp_path):
    model = source(num_hidden_layers=9, intermediate_size=32)
    run(model, "drop --blocks 0,4 --dtype q4_k_m")
    tonsor(
        "drop", model, (blind := tmp_path / "blind.gguf"), "--blocks", "0,4", "--dtype", "q4_k_m"
    )
    ours, theirs = (
        tonsor.json("inspect", path, "--tensors") for path in (tmp_path / "out.gguf", blind)
    )
    assert ours["tensors"] == theirs["tensors"]


def zeros(tonsor, model, tmp_path):
    tonsor("convert", model, (floats := tmp_path / "floats"), "--dtype", "f32", "--force")
    return {
        name: {place for place, value in enumerate(tensor.values) if value == 0}
        for name, tensor in read_weights(floats).items()
        if "proj.weight" in name
    }


@pytest.mark.parametrize(
    "flags",
    ["q4_0", "q4_1 --method rtn", "q4_k --pure", "q2_k --method awq", "w3a16_asym --method gptq"],
)
def test_a_sparse_model_keeps_its_zeros(tonsor, run, source, tmp_path, flags):
    run(source(**WHOLE_K_BLOCKS), "prune --sparsity 2:4 --method magnitude", "sparse")
    report = run(tmp_path / "sparse", f"quantize --type {flags}")
    before = zeros(tonsor, tmp_path / "sparse", tmp_path)
    after = zeros(tonsor, report["destination"], tmp_path)
    assert all(places and places <= after[name] for name, places in before.items())


@pytest.mark.parametrize(
    "flags", ["q5_k --pure", "w4a16 --method sparsegpt", "q4_1 --method wanda"]
)
def test_pruning_and_quantising_at_once(tonsor, run, source, flags):
    report = run(source(**WHOLE_K_BLOCKS), f"prune --sparsity 2:4 --dtype {flags}")
    assert tonsor.json("inspect", report["destination"], "--sparsity")["sparsity_pattern"] == "2:4"


def test_a_grid_without_zero_is_refused_for_sparse_weights(tonsor, run, source, text, tmp_path):
    run(source(), "prune --sparsity 0.5 --method magnitude", "sparse")
    out, why = tmp_path / "out.gguf", {"code": "cannot-express", "says": "lose its zeros"}
    tonsor.refuses("quantize", tmp_path / "sparse", out, "--type", "iq4_nl", *text.flags, **why)
    tonsor.refuses("prune", source(), out, "--sparsity", 0.5, "--dtype", "iq4_nl", **why)


@pytest.mark.parametrize("way", ["", "--compact"])
@pytest.mark.parametrize("flags", ["w4a16 --format gptq --method gptq", "iq4_nl --method awq"])
def test_a_model_with_dropped_sublayers(tonsor, run, source, tmp_path, way, flags):
    tonsor("drop", source(), tmp_path / "dropped", "--attn", "0,2", "--mlp", 1, *way.split())
    dense = run(source(), f"quantize --type {flags}", "dense")
    report = run(tmp_path / "dropped", f"quantize --type {flags}")
    assert "lossy" not in codes(report, "warning")
    assert report["kl_divergence"] < 2 * dense["kl_divergence"]


@pytest.mark.parametrize("kind", ["q4_0", "q4_k_m"])  # the second has only its fall-back types
def test_a_drop_that_changes_no_weight_keeps_the_codes(tonsor, run, source, tmp_path, kind):
    first = run(source(), f"quantize --type {kind}", "first")["destination"]
    judged = run(first, f"drop --blocks 1 --dtype {kind}")["destination"]
    tonsor("drop", first, (blind := tmp_path / "blind.gguf"), "--blocks", 1, "--dtype", kind)
    tonsor("diff", blind, judged)


@pytest.fixture
def made(tonsor, source, tmp_path):
    """A source that another command has written."""

    def of(words, family="llama", **settings):
        command, *flags = words.split()
        path = tmp_path / ("made.gguf" if re.search(r"\bq\d", words) else "made")
        tonsor(command, source(family, **settings), path, *flags, "--no-sync")
        return path

    return of


@pytest.mark.parametrize(
    ("family", "first", "words"),
    [
        ("llama", "convert", "drop --blocks 1 --dtype bf16"),
        ("llama", "convert", "prune --sparsity 0.5 --method magnitude --dtype bf16"),
        ("llama", "convert --dtype w4a16", "drop --blocks 1 --dtype w2a16"),
        ("llama", "convert --dtype w4a16", "drop --blocks 1 --to gguf"),
        ("llama", "convert --dtype fp8", "drop --count 1"),
        ("llama", "convert --dtype q8_0", "drop --blocks 1"),
        ("llama", "drop --attn 1 --compact", "drop --mlp 0 --dtype w4a16"),
        ("llama", "drop --attn 1 --compact", "drop --blocks 2 --dtype q4_0"),
        ("llama", "drop --attn 1 --compact", "quantize --type q4_0 --method rtn"),
        ("gpt2", "convert --dtype q4_0", "drop --mlp 1 --dtype q4_0"),
        ("gemma2", "convert", "prune --sparsity 0.5 --method magnitude --to gguf --dtype bf16"),
    ],
)
def test_the_figures_are_of_both_files_as_they_are(tonsor, run, made, family, first, words):
    model = made(first, family)
    assert run(model, words)["weight_bytes_before"] == tonsor.json("inspect", model)["bytes"]


def test_a_drop_that_changes_the_mix_is_judged_in_the_new_one(run, made):
    report = run(made("convert --dtype q4_0"), "drop --blocks 0 --dtype q4_0 --pure")
    assert "lossy" in codes(report, "warning")


def test_a_drop_repacks_integers_as_blocks(run, made):
    report = run(made("convert --dtype w4a16 --format gptq"), "drop --blocks 1 --dtype q4_0")
    assert "repacked" in codes(report, "note")
    assert "lossy" not in codes(report, "warning")


@pytest.mark.parametrize(
    ("kind", "flags"),
    [("w4a16", "w4a16 --method rtn"), ("fp8", "q4_0"), ("q4_0", "q4_0"), ("q4_0", "w4a16")],
)
def test_quantising_twice_is_warned_of(run, made, kind, flags):
    report = run(made(f"convert --dtype {kind}"), f"quantize --type {flags}")
    finding(report, "warning", "lossy", "quantised already")


def test_what_is_not_quantised_again_is_not_rounded(run, made):
    model = made("convert --dtype w4a16 --format gptq")
    report = run(model, "quantize --type w8a16 --method rtn")
    before, after = (read_weights(path) for path in (model, Path(report["destination"])))
    assert before["model.norm.weight"] == after["model.norm.weight"]


def test_a_format_alone_is_for_integers_that_stay(tonsor, run, source, text, tmp_path):
    exact, inexact, out = (tmp_path / name for name in ("exact", "inexact", "refused"))
    tonsor("convert", source(), exact, "--dtype", "w4a16", "--format", "gptq")
    tonsor("convert", source(), inexact, "--dtype", "w4a16")
    assert "repacked" in codes(run(exact, "drop --blocks 1 --format awq"), "note")
    flags = "--blocks", 1, "--format", "awq", *text.flags
    tonsor.refuses("drop", inexact, out, *flags, code="usage", says="no exact form")
    tonsor.refuses("drop", exact, out, *flags, "--heal", code="usage", says="changes the weights")


@pytest.mark.parametrize("kind", ["q4_0", "w4a16 --format awq --group-size 32"])
def test_a_shape_that_is_chosen_has_whole_blocks(run, source, kind):
    report = run(source(), f"shear --keep 70% --no-heal --dtype {kind}")
    assert "no-smaller" not in codes(report, "warning")


@pytest.mark.parametrize("form", ["", "--format compressed-tensors"])
@pytest.mark.parametrize("words", ["quantize --method gptq", "drop --blocks 0"])
def test_fp8_is_described_as_convert_describes_it(tonsor, run, source, tmp_path, words, form):
    flags = ["--dtype", "fp8", *form.split()]
    run(source(), " ".join([words, *flags]))
    tonsor("convert", source(), tmp_path / "plain", *flags)
    found, wanted = (read_config(tmp_path / name) for name in ("out", "plain"))
    assert found["quantization_config"] == wanted["quantization_config"]


def test_matrices_that_no_group_fits_stay_in_floats(run, source):
    assert "lossy" not in codes(run(source(), "shear --ffn 72 --dtype w4a16"), "warning")


def test_an_update_has_the_quantised_values(tonsor, run, source, tmp_path):
    update = tmp_path / "update.pt"
    report = run(source(), f"prune --sparsity 0.5 --dtype w4a16 --save-update {update}")
    tonsor("patch", source(), tmp_path / "patched", "--update", update)
    tonsor("diff", tmp_path / "patched", report["destination"], "--logits")


@pytest.mark.parametrize("kind", ["w4a16", "w4a16 --format gptq", "fp8"])
def test_repeated_kv_heads_are_no_difference_from_packed_ones(tonsor, made, tmp_path, kind):
    packed = made(f"convert --dtype {kind}", "mistral", sliding_window=None)
    tonsor("convert", packed, (repeated := tmp_path / "repeated.pt"), "--to", "composer")
    assert "kv-heads" in codes(tonsor.json("diff", packed, repeated), "note")
