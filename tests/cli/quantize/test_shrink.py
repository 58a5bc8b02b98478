"""shrink: the size that it keeps to, what it chooses, and what it says."""

import shlex
import shutil
import signal
from xml.etree import ElementTree

import pytest

from harness.faults import send
from harness.llama import Llama, read_config, read_weights, write_weights
from harness.program import codes, findings, snapshot
from harness.quantize import BLOCKS
from harness.tasks import items_of, write_lines
from harness.tensors import Tensor
from harness.text import write_byte_tokenizer, write_random_text

# The smallest types leave a tiny Llama 17% of its f32 size, so under that it must be cut.
UNCUT, CUT = "22%", "14%"
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32}


def bytes_of(path):
    return sum(each.stat().st_size for each in (path.iterdir() if path.is_dir() else [path]))


@pytest.fixture
def shrink(tonsor, text, tmp_path):
    """Holds the output to the size and the report to the output, and returns the report."""

    def to(model, size, *flags, name="out.gguf"):
        out, flags = tmp_path / name, [*text.flags, *flags, "--no-sync", "--threads", 1]
        report = tonsor.json("shrink", model, out, "--size", size, *flags)
        assert report["bytes"] == bytes_of(out) <= report["max_bytes"]
        divergence = text.divergence(tonsor, out, model)
        assert report["kl_divergence"] == pytest.approx(divergence, rel=1e-3, abs=1e-7)
        (chosen,) = (each for each in report["candidates"] if each["chosen"])
        assert chosen["bytes"] == report["bytes"]
        assert chosen["kl_divergence"] == report["kl_divergence"]
        assert chosen["shape"] == report["shape"]
        return report

    return to


def commands_of(report):
    return [shlex.split(step)[1] for step in report["steps"]]


def of_basis(report, basis):
    return [each for each in report["candidates"] if each["basis"] == basis]


def scaled(folder, factors, **settings):
    """A Llama whose tensors are multiplied, value by value, by factor(name, index)."""
    llama = Llama(vocab_size=256, **BLOCKS | settings)
    for name, tensor in llama.tensors.items():
        values = [value * factors(name, i) for i, value in enumerate(tensor.values)]
        llama.tensors[name] = Tensor.of(values, shape=tensor.shape)
    return write_byte_tokenizer(llama.save(folder))


# ---- The size -----------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("family", "size", "settings"),
    [
        ("llama", UNCUT, {}),
        ("llama", CUT, {}),
        ("mixtral", CUT, EXPERTS),
        ("gemma2", CUT, {"sliding_window": 128}),
        ("gpt_neox", UNCUT, {"tie_word_embeddings": True}),  # whose file has the head twice
    ],
)
def test_a_file_is_within_two_percent_of_the_size(shrink, source, family, size, settings):
    report = shrink(source(family, **settings), size)
    assert report["max_bytes"] == int(float(size[:-1]) / 100 * report["weight_bytes_before"])
    assert report["bytes"] > 0.98 * report["max_bytes"]
    assert (report["shape"] == report["shape_before"]) == (size == UNCUT)
    assert report["shape"]["ffn"] % 32 == 0


@pytest.mark.parametrize(("size", "kind"), [("50%", "w8a16"), ("35%", "w4a16")])
def test_a_folder_counts_all_its_files(shrink, source, tmp_path, size, kind):
    report = shrink(source(), size, "--format", "compressed-tensors", name="out")
    assert report["type"] == kind
    assert "bfloat16" in read_config(tmp_path / "out").values()


@pytest.mark.parametrize(("name", "size"), [("out.gguf", "150kB"), ("out", "230kB")])
def test_buffers_that_loaders_compute_take_no_room(shrink, source, tmp_path, name, size):
    masked = shutil.copytree(source("gpt2"), tmp_path / "masked")
    mask = Tensor.of([1.0] * 256**2, shape=(1, 1, 256, 256))
    write_weights(masked, read_weights(masked) | {"transformer.h.0.attn.bias": mask})
    plain, report = (
        shrink(source("gpt2"), size, name=name),
        shrink(masked, size, "--force", name=name),
    )
    for field in ("shape", "quantized", "weight_bytes", "kl_divergence"):
        assert report[field] == plain[field]


def test_the_record_of_many_sources_has_room(tonsor, source, tmp_path):
    flags = ["--seq-len", 16, "--samples", 80, "--no-sync", "--force"]
    for number in range(80):
        flags += ["--data", write_random_text(tmp_path / f"{number}.txt", 400).name]
    words = ["shrink", source(), tmp_path / "out", *flags, "--size"]
    taken = tonsor.json(*words, "40%", cwd=tmp_path)["bytes"]
    assert tonsor.json(*words, taken - 1, cwd=tmp_path)["bytes"] < taken


def test_gpt2_gets_the_format_that_takes_it(shrink, source, tmp_path):
    shrink(source("gpt2"), "48%", name="out")
    assert read_config(tmp_path / "out")["quantization_config"]["quant_method"] == "gptq"


@pytest.mark.parametrize(
    ("size", "expected"),
    [("150kB", 150_000), ("0.15 mb", 150_000), ("128KiB", 131_072), ("0.25", 0.25), ("25 %", 0.25)],
)
def test_a_size_as_users_type_it(tonsor, source, text, tmp_path, size, expected):
    words = ["shrink", source(), tmp_path / "out.gguf", "--size", size, *text.flags, "--dry-run"]
    report = tonsor.json(*words)
    whole = report["weight_bytes_before"] if expected < 1 else 1
    assert report["max_bytes"] == int(expected * whole)
    assert report["bytes"] <= report["max_bytes"]
    assert report["forecast"]["seconds"] > 0
    assert not snapshot(tmp_path)


@pytest.mark.parametrize(("size", "flag"), [("1GB", ""), ("60%", " --dtype f16")])
def test_a_model_that_fits_in_floats_is_only_converted(shrink, source, tmp_path, size, flag):
    report = shrink(source(), size)
    assert report["steps"] == [f"tonsor convert {source()} {tmp_path / 'out.gguf'}{flag}"]
    assert report["kl_divergence"] < 1e-5


def test_nothing_is_measured_if_the_largest_types_fit(shrink, source):
    report = shrink(source(), "40%")
    assert set(report["quantized"]) == {"q8_0"}
    assert [each["basis"] for each in report["candidates"]] == ["result"]


def test_a_size_that_cannot_be_met_is_refused_with_one_that_can(tonsor, shrink, source, tmp_path):
    words = ["shrink", source(), tmp_path / "out.gguf", "--size", "1%"]
    error = tonsor.refuses(*words, code="impossible")
    assert "forecast" not in tonsor(*words, status=2).stderr
    assert not snapshot(tmp_path)
    report = shrink(source(), error["message"].rpartition("still ")[2])
    assert report["shape"]["layers"] == 1


def test_ruin_is_said_before_the_forecast(tonsor, source, text, tmp_path):
    words = ["shrink", source(), tmp_path / "out.gguf", *text.flags, "--dry-run", "--size"]
    said = [each["code"] for each in tonsor.json(*words, "10%")["findings"]]
    assert said.index("ruinous") < said.index("forecast")
    assert "ruinous" not in codes(tonsor.json(*words, UNCUT), "warning")


def test_ruin_is_said_once_it_is_measured(shrink, tmp_path):
    sharp = scaled(tmp_path / "in", lambda name, _: 30 if "lm_head" in name else 1)
    report = shrink(sharp, "18%")
    assert report["kl_divergence"] > 1
    (warning,) = (each for each in report["findings"] if each["code"] == "ruinous")
    assert "KL divergence" in warning["message"]


# ---- The choice ---------------------------------------------------------------------------------


def test_it_says_when_quantising_alone_wins(tonsor, source, text, tmp_path):
    words = ["shrink", source(), tmp_path / "out.gguf", "--size", UNCUT, *text.flags]
    assert "chose quantising alone" in tonsor(*words).stdout


def test_a_block_that_does_nothing_goes_to_pay_for_better_types(shrink, tmp_path):
    def factor(name, _):
        return 1e-4 if name.startswith("model.layers.1.") and "proj" in name else 1

    report = shrink(scaled(tmp_path / "in", factor), UNCUT)
    assert report["dropped"]["blocks"] == [1]
    assert report["shape"]["ffn"] == BLOCKS["intermediate_size"]
    assert commands_of(report) == ["drop", "quantize"]


def test_so_do_channels(shrink, tmp_path):
    def factor(name, index):
        return 1e-4 if "down_proj" in name and index % 3 == 0 else 1

    report = shrink(scaled(tmp_path / "in", factor), "19%")
    assert (report["shape"]["layers"], report["shape"]["ffn"]) == (3, 64)
    assert commands_of(report) == ["shear", "quantize"]


@pytest.mark.parametrize(("name", "size"), [("out.gguf", "100kB"), ("out", "140kB")])
def test_a_quantised_source_is_not_taken_to_round_for_nothing(
    tonsor, shrink, source, tmp_path, name, size
):
    """Healing takes its weights off their grid."""
    tonsor("convert", source(), rounded := tmp_path / "in.gguf", "--dtype", "q4_0", "--pure")
    tonsor("convert", rounded, floats := tmp_path / "in", "--dtype", "f32")
    estimates = [
        of_basis(shrink(model, size, "--force", name=name), "estimate")
        for model in (source(), floats)
    ]
    for plain, on_grid in zip(
        *([e for e in each if not e["cuts"]] for each in estimates), strict=True
    ):
        assert 0.5 < on_grid["kl_divergence"] / plain["kl_divergence"] < 2


def test_a_mixture_can_lose_experts(shrink, source):
    report = shrink(source("mixtral", **EXPERTS), CUT)
    assert {trial["shape"]["experts"] for trial in report["trials"]} == {8, 7, 6}
    assert ["experts"] in [each["cuts"] for each in of_basis(report, "estimate")]


def test_candidates_that_are_close_are_tried(shrink, source):
    report = shrink(source(), CUT)
    trials = of_basis(report, "trial")
    assert len(trials) > 1
    assert all(trial["bytes"] <= report["max_bytes"] for trial in trials)
    assert min(trials, key=lambda trial: trial["kl_divergence"])["shape"] == report["shape"]
    estimated = [each["cuts"] for each in of_basis(report, "estimate")]
    assert all(trial["cuts"] in estimated for trial in trials)


def test_the_width_stays_whole_blocks_of_the_best_types(tonsor, source, text, tmp_path):
    model = source(intermediate_size=768, num_hidden_layers=1)
    words = ["shrink", model, tmp_path / "out.gguf", "--size", "11%", *text.flags, "--dry-run"]
    assert tonsor.json(*words)["shape"]["ffn"] == 256


@pytest.mark.parametrize(("name", "size"), [("out.gguf", CUT), ("out", "25%")])
def test_the_steps_make_a_model_like_it(tonsor, shrink, source, text, tmp_path, name, size):
    report = shrink(source(), size, name=name)
    (out := tmp_path / name).rename(tmp_path / "first")
    for step in report["steps"]:
        last = tonsor.json(*shlex.split(step)[1:], "--no-sync")
    assert last["parameters"] == report["parameters"]
    assert last["weight_bytes"] == pytest.approx(report["weight_bytes"], rel=0.02)
    assert bytes_of(out) <= report["max_bytes"]
    assert text.divergence(tonsor, out, source()) < 2 * report["kl_divergence"]


def test_the_step_for_a_compact_source_gives_the_same_size(tonsor, shrink, source, tmp_path):
    tonsor("drop", source(), compact := tmp_path / "compact", "--mlp", 1, "--compact")
    report = shrink(compact, "27%")
    (step,) = report["steps"]
    again = tonsor.json(*shlex.split(step)[1:], "--force", "--no-sync")
    assert again["weight_bytes"] == pytest.approx(report["weight_bytes"], rel=0.02)


# ---- Time, tasks and the plot -------------------------------------------------------------------


def test_what_is_left_of_the_time_goes_to_distilling(faulty, source, text, tmp_path):
    """The run is stopped once it has begun, so the hour costs nothing."""
    words = ["shrink", source(), tmp_path / "out.gguf", "--size", UNCUT, *text.flags]
    assert faulty("", *words, "--time", "1h", "--dry-run").json["forecast"]["seconds"] == 3600
    kill = send("create=*/recovering*", signal.SIGKILL, 1)
    faulty(kill, *words, "--time", "1h", status=-signal.SIGKILL)


def test_a_time_that_is_too_short_still_gives_the_model(shrink, source):
    report = shrink(source(), UNCUT, "--time", "0.000001s")
    warnings = [each["message"] for each in findings(report, "warning")]
    assert any("more than --time" in each for each in warnings)
    assert any("no time was left" in each for each in warnings)
    assert not report["recovered"]


def test_tasks_are_scored_as_eval_scores_the_file(tonsor, shrink, source, tmp_path):
    write_lines(items := tmp_path / "piqa.jsonl", items_of("piqa", 12))
    model, task = source(max_position_embeddings=256), ["--task", f"piqa={items}", "--limit", 9]
    report = shrink(model, CUT, *task)
    assert report["tasks"]["piqa"]["items"] == 9
    wanted = tonsor.json("eval", tmp_path / "out.gguf", "--against", model, *task)["tasks"]
    assert report["tasks"] == wanted


def test_an_item_that_cannot_be_scored_is_refused_before_the_work(tonsor, source, text, tmp_path):
    write_lines(
        items := tmp_path / "a.jsonl", [{"goal": "", "sol1": "a" * 999, "sol2": "b", "label": 0}]
    )
    words = ["shrink", source(), tmp_path / "out.gguf", "--size", UNCUT, *text.flags]
    tonsor.refuses(*words, "--task", f"piqa={items}", code="too-many-positions")
    assert list(snapshot(tmp_path)) == ["a.jsonl"]


def test_the_plot_has_every_candidate(shrink, source, tmp_path):
    report = shrink(source(), CUT, "--plot", tmp_path / "plot.svg")
    parts = list(ElementTree.parse(tmp_path / "plot.svg").iter())
    dots = [part for part in parts if part.tag.endswith("circle")]
    assert len(dots) == len(of_basis(report, "trial")) + 1 + 2  # with the result, and two keys
    points = sum(part.get("d", "").count("h0") for part in parts)
    assert points == len(of_basis(report, "estimate")) > 0


@pytest.mark.parametrize("step", ["trying-ffn-*", "trying-candidate-2*"])
def test_a_run_that_is_killed_resumes_to_the_same_bytes(faulty, source, text, tmp_path, step):
    def to(name):
        return ["shrink", source(), tmp_path / name, "--size", CUT, *text.flags]

    faulty(send(f"create=*/{step}", signal.SIGKILL, 1), *to("killed.gguf"), status=-signal.SIGKILL)
    resumed, whole = faulty("", *to("killed.gguf")).json, faulty("", *to("whole.gguf")).json
    assert "resumed" in codes(resumed, "note")
    assert resumed["candidates"] == whole["candidates"]
    assert (tmp_path / "killed.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


def test_the_recorded_command_gives_the_same_bytes(tonsor, shrink, source, tmp_path):
    words = shlex.split(shrink(source(), "25%", name="out")["command"])[1:]
    tonsor(*words, "--no-sync", cwd=tmp_path)
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "OUT")]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("name", "flags", "says"),
    [
        ("out.gguf", "", "--size 4GB"),
        ("out.gguf", "--size 4,5GB", "such as 4GB"),
        ("out.gguf", "--size 4", "add a unit"),
        ("out.gguf", "--size 0%", "such as 25%"),
        ("out.gguf", "--size 250%", "100%"),
        ("out.gguf", "--size 20% --dtype q4_0", "--dtype"),
        ("out.gguf", "--size 20% --pure", "--pure"),
        ("out.gguf", "--size 20% --group-size 32", "--group-size"),
        ("out.gguf", "--size 20% --time 30", "with its unit"),
        ("out.gguf", "--size 20% --time 1h --recover 1M", "--recover"),
        ("out.gguf", "--size 20% --limit 3", "--task"),
        ("out.gguf", "--size 20% --task piqa=nowhere.jsonl", "nowhere.jsonl"),
        ("out.safetensors", "--size 20%", "layout"),
    ],
)
def test_options_that_are_refused(tonsor, source, tmp_path, name, flags, says):
    tonsor.refuses("shrink", source(), tmp_path / name, *flags.split(), says=says)
    assert not snapshot(tmp_path)
