"""What `train` makes, reports and refuses."""

import json
import random
import shlex
from xml.etree import ElementTree

import pytest

from harness.cuts import save_runnable
from harness.faults import later, limit
from harness.llama import Llama, read_config, read_weights
from harness.program import codes, findings, snapshot

BRIEF = ["--tokens", 128, "--batch-tokens", 32]


def said(report, code):
    return " ".join(each["message"] for each in report["findings"] if each["code"] == code)


def test_the_figures_are_those_of_the_file_on_text_that_was_held_out(
    tonsor, source, teacher, texts, data, out, tmp_path
):
    report = tonsor.json(
        "train", source, out, *data, *BRIEF, "--teacher", teacher, "--dtype", "bf16"
    )
    assert (report["tokens"], report["steps"], len(report["curve"]["losses"])) == (128, 4, 4)
    held_out = tmp_path / "held-out.txt"
    held_out.write_bytes(texts[0].read_bytes()[-16 * report["text"]["held_out_windows"] :])
    before, after = (
        tonsor.json("eval", model, "--data", held_out, "--seq-len", 16, "--against", teacher)
        for model in (source, out)
    )
    assert {tensor.dtype for tensor in read_weights(out).values()} == {"bf16"}
    assert report["perplexity_before"] == before["perplexity"]
    assert report["perplexity_after"] == after["perplexity"]
    assert report["perplexity_teacher"] == after["base_perplexity"]
    assert report["kl_divergence"] == after["kl_divergence"] < before["kl_divergence"]
    assert report["kl_divergence_before"] == before["kl_divergence"]
    assert "distilled from" in (out / "README.md").read_text()


def test_the_record_has_a_command_that_makes_the_same_bytes(tonsor, source, domains, out, tmp_path):
    options = "--tokens 0.2K --seed 3 --warmup 2 --weight-decay 0.1 --clip 0 --schedule Linear"
    options += " --reference-loss letters=5 --reference-loss digits=6 --shuffle"
    tonsor("train", source, out, *domains, *options.split())
    words = shlex.split(json.loads((out / "tonsor-cut.json").read_text())["command"])
    tonsor(*[tmp_path / "again" if word == "OUT" else word for word in words[1:]])
    assert snapshot(tmp_path / "again") == snapshot(out)


def test_each_setting_changes_the_weights(tonsor, source, data, tmp_path):
    settings = ["", "--lr 1e-2", "--warmup 3", "--schedule linear", "--schedule constant"]
    settings += ["--final-lr 0", "--weight-decay 0.5", "--clip 0", "--betas 0.5,0.9", "--seed 1"]
    settings += ["--no-shuffle", "--shuffle"]
    weights = set()
    for number, setting in enumerate(settings):
        tonsor("train", source, tmp_path / str(number), *data, *BRIEF, *setting.split())
        weights.add((tmp_path / str(number) / "model.safetensors").read_bytes())
    assert len(weights) == len(settings)


@pytest.mark.parametrize("as_documents", [False, True])
def test_it_trains_on_all_but_the_text_that_it_is_judged_on(
    tonsor, source, out, tmp_path, as_documents
):
    """Three long documents must not cost the rest of two of them."""
    rng, folder = random.Random(0), tmp_path / "text"
    folder.mkdir()
    for number in range(3 if as_documents else 1):
        size = 150_000 if as_documents else 450_000
        (folder / f"{number}.txt").write_text("".join(rng.choices("abcdefgh ", k=size)))
    path = folder if as_documents else folder / "0.txt"
    report = tonsor.json("train", source, out, "--data", path, "--tokens", "1M", "--dry-run")
    assert report["text"]["repeats"] == {"validation": 0, "held_out": 0}
    kept = (450_000 - 2048 - 4096 - 3 * 2048) // 128 * 128
    assert f"the {kept} tokens of " in said(report, "repeated-text")
    assert "2.3 times" in said(report, "repeated-text")
    assert report["forecast"]["scratch_bytes"] == 4 * kept + 28 * report["parameters"]
    assert not snapshot(out.parent)


def test_held_out_text_that_recurs_far_on_is_warned_of(tonsor, source, out, tmp_path):
    (text := tmp_path / "twice.txt").write_text(
        2 * "".join(random.Random(0).choices("ab", k=40_000))
    )
    report = tonsor.json("train", source, out, "--data", text, "--tokens", "64k", "--dry-run")
    assert "held-out text repeats the training text" in said(report, "repeated-text")


def test_a_teacher_writes_the_text(tonsor, source, teacher, out):
    options = ["--teacher", teacher, "--seq-len", 16, "--eval-tokens", 32]
    report = tonsor.json("train", source, out, *options, *BRIEF)
    assert report["kl_divergence"] < report["kl_divergence_before"]
    assert report["domains"][0]["text_tokens"] == 128


def test_a_teacher_shifts_the_mix_unless_it_is_fixed(tonsor, source, teacher, texts, out):
    options = ["--data", f"{texts[0]}:3", "--data", texts[1], "--seq-len", 16, "--teacher", teacher]
    fixed = tonsor.json("train", source, out, *options, *BRIEF, "--fixed-mix")["domains"]
    assert [(each["name"], each["proportion"]) for each in fixed] == [
        ("letters", 0.75),
        ("digits", 0.25),
    ]
    options += ["--reference-loss", "digits=0", "--force"]
    letters, digits = tonsor.json("train", source, out, *options, *BRIEF)["domains"]
    assert (letters["reference_loss"], digits["reference_loss"]) == (fixed[0]["reference_loss"], 0)
    assert digits["proportion"] > 0.99


def test_zeros_and_dropped_sublayers_stay(tonsor, source, data, out, tmp_path):
    few = [*data, "--samples", 2]
    tonsor("prune", source, tmp_path / "sparse", "--sparsity", "2:4", "--method", "magnitude", *few)
    tonsor("drop", tmp_path / "sparse", tmp_path / "cut", "--attn", 1)
    assert tonsor.json("train", tmp_path / "cut", out, *data, *BRIEF)["sparse_matrices"] == 10
    assert read_config(out) == read_config(tmp_path / "cut")
    before, after = read_weights(tmp_path / "cut"), read_weights(out)
    for name, tensor in before.items():
        assert [not x for x in after[name].values] == [not x for x in tensor.values], name
        is_dropped = ".1.self_attn" in name or ".1.input_layernorm" in name
        assert (after[name] == tensor) == is_dropped, name


def test_a_quantised_source_is_dequantised(tonsor, source, data, out, tmp_path):
    tonsor("convert", source, tmp_path / "fp8", "--dtype", "fp8")
    report = tonsor.json("train", tmp_path / "fp8", out, *data, *BRIEF)
    assert "dequantized" in codes(report, "warning")
    assert {tensor.dtype for tensor in read_weights(out).values()} == {"bf16"}


def test_a_run_that_does_harm_says_so(tonsor, source, data, out):
    report = tonsor.json(
        "train", source, out, *data, *BRIEF, "--teacher", source, "--lr", 0.1, "--weight-decay", 1
    )
    assert "no-gain" in codes(report, "warning")


def test_a_run_ends_when_its_time_is_up(faulty, source, data, out):
    """Each reading of the clock takes a second, and a step reads it twice or more."""
    report = faulty(
        later(1), "train", source, out, *data, "--time", "0.1 MIN", "--batch-tokens", 16
    ).json
    assert 2 <= report["steps"] <= 6
    assert report["training_seconds"] < 7


@pytest.mark.parametrize("option", ["--warmup", "--eval-interval"])
def test_a_time_that_is_too_short_for_a_setting_is_warned_of(tonsor, source, data, out, option):
    report = tonsor.json("train", source, out, *data, "--time", "0.001s", option, 100_000)
    assert f"fewer than {option}" in said(report, "no-change")


def test_the_summary_the_log_and_the_plot(faulty, source, domains, out, tmp_path):
    words = ["train", source, out, *domains, *BRIEF, "--eval-interval", 2, "--progress"]
    plot = tmp_path / "curve.svg"
    result = faulty.program(*words, "--plot", plot, env=faulty.environment(later(10)))
    assert "trained on 128 tokens, in 4 steps of 32" in result.stdout
    assert "digits" in result.stdout
    lines = [line for line in result.stderr.splitlines() if "to train, loss " in line]
    assert [line.split("%")[0].split()[-1] for line in lines] == ["25", "50", "75", "100"]
    assert all(line.endswith(" left") for line in lines)
    words = set(ElementTree.parse(plot).getroot().itertext())
    assert {"Training", "letters", "digits", "Cross-entropy"} <= words


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("", "--tokens 10M, or --time 30min"),
        ("--tokens 1k --time 1h", "exclude each other"),
        ("--tokens 30min", "a number of tokens"),
        ("--time 30", "with its unit"),
        ("--tokens 1k --lr 0", "above 0"),
        ("--tokens 1k --lr inf", "finite"),
        ("--tokens 1k --dtype w4a16", "tonsor quantize TRAINED OUT --type w4a16"),
        ("--tokens 1k --samples 4", "--eval-tokens"),
        ("--tokens 1k --batch-tokens 8", "--batch-tokens 128"),
        ("--tokens 1k --warmup 0.05", "such as 5%"),
        ("--tokens 1k --warmup 100", "the whole run has"),
        ("--tokens 1k --eval-interval 100", "the whole run has"),
        ("--tokens 1k --final-lr 0.1", "above the peak"),
        ("--tokens 1k --final-lr 0 --schedule constant", "no --final-lr"),
        ("--tokens 1k --betas 0.9", "two numbers"),
        ("--tokens 1k --reference-loss letters=2", "no reference loss for digits"),
        ("--tokens 1k --reference-loss words=2", "the domains are letters, digits"),
        ("--tokens 1k --reference-loss letters", "letters=2.1"),
        ("--tokens 1k --reference-loss letters=2 --fixed-mix", "exclude each other"),
    ],
)
def test_mistakes_are_refused(tonsor, source, domains, out, options, says):
    tonsor.refuses("train", source, out, *domains, *options.split(), code="usage", says=says)
    assert not snapshot(out.parent)


def test_what_cannot_be_trained_is_refused(tonsor, faulty, source, teacher, data, out, tmp_path):
    tonsor.refuses("train", source, out, *BRIEF, says="--teacher MODEL")
    other = Llama(vocab_size=300, num_hidden_layers=1).save(tmp_path / "other")
    tonsor.refuses("train", source, out, *data, *BRIEF, "--teacher", other, code="config-mismatch")
    (short := tmp_path / "short.txt").write_text("a" * 20)
    words = ["--data", short, "--seq-len", 16]
    tonsor.refuses("train", source, out, *words, *BRIEF, code="too-little-data")

    own = save_runnable(Llama(vocab_size=256, num_hidden_layers=1), tmp_path / "own")
    before = snapshot(own)
    tonsor.refuses("train", source, own, *data, *BRIEF, "--teacher", own, "--force")
    assert snapshot(own) == before

    room = 3 * (source / "model.safetensors").stat().st_size // 2
    report = faulty(limit("statvfs", room), "train", source, out, *data, *BRIEF, status=2).json
    assert findings(report, "error")[0]["code"] == "no-space"
    assert not snapshot(out.parent)
