"""Nothing above backend/ reads or writes a back end's memory by itself.

Every job runs here on a back end whose addresses would crash the host, and gives the CPU's results:
the same bytes with the CPU's batch sizes, and the same but for rounding with tiny ones.
"""

import re
import signal

import pytest

from harness.cuts import data_flags
from harness.families import save_family
from harness.faults import send
from harness.llama import read_weights
from harness.program import findings, snapshot
from harness.quantize import save_quantizable
from harness.tasks import task_flags

QUERIES = [
    "eval SRC --against OTHER",
    "eval SRC --against OTHER --precision bf16",
    "eval SRC --against OTHER --shots 1 --limit 2 TASKS",
    "score SRC",
    "diff SRC OTHER --logits",
    "generate SRC --prompt Once_upon_a_time --max-tokens 9",
    "generate SRC --max-tokens 9 --temperature 1 --seed 3",
]
CUTS = [
    "drop --count 1",
    "drop --count 2 --method iterative --target all --heal",
    "drop --count 1 --method loss",
    "prune --sparsity 0.5",
    *(f"prune --sparsity 0.5 --method {m}" for m in ("magnitude", "wanda", "sparsegpt", "admm")),
    *(f"prune --sparsity 2:4 --method {m}" for m in ("wanda", "sparsegpt", "admm-rows")),
    "shear --heads 4",
    "shear --ffn 24",
    "shear --hidden 36",
    "prune --sparsity 2:4 --method magnitude --recover 200",
]
VARYING = re.compile(r"command|device|destination|findings|forecast|.*_?seconds?")


@pytest.fixture(scope="module", params=["llama", "mixtral"])
def model(request, new_folder):
    return save_family(request.param, new_folder(request.param))


@pytest.fixture(scope="module")
def other(tonsor, model, new_folder):
    tonsor("drop", model, (folder := new_folder("other") / "out"), "--mlp", 1)
    return folder


@pytest.fixture(scope="module")
def data(new_folder):
    return data_flags(new_folder("data") / "text.txt", 24)


def results(value, path=""):
    """A report's values by their paths, but for the device's name, times and the like."""
    if isinstance(value, list):
        value = {str(i): item for i, item in enumerate(value)}
    if not isinstance(value, dict):
        return {path: value}
    kept = [results(item, f"{path}/{k}") for k, item in value.items() if not VARYING.fullmatch(k)]
    return {name: item for each in kept for name, item in each.items()}


def figures(report):
    """Without the sizes of files, since the record has the device's name."""
    return {name: value for name, value in results(report).items() if not name.endswith("/bytes")}


def notes(report, code):
    return " ".join(each["message"] for each in findings(report, "note") if each["code"] == code)


@pytest.mark.parametrize("line", QUERIES)
def test_a_query(sealed, model, other, data, tmp_path, line):
    words = [{"SRC": model, "OTHER": other}.get(word, word) for word in line.split()]
    if words[-1] == "TASKS":
        words[-1:] = task_flags(tmp_path, ["piqa", "lambada_openai"])
    elif "generate" not in words:
        words += data
    cpu, same, small = (
        sealed.json(*words, "--device", device, status=int("diff" in words))
        for device in ("cpu", "sealed", "sealed:small")
    )
    assert same["device"] == "sealed"
    assert results(same) == results(cpu)
    assert results(small) == pytest.approx(results(cpu), rel=1e-4)


@pytest.mark.parametrize("line", CUTS)
def test_a_cut(sealed, model, data, tmp_path, line):
    command, *flags = line.split()
    cpu, same, small = (
        sealed.json(command, model, tmp_path / device, *flags, *data, "--device", device)
        for device in ("cpu", "sealed", "sealed:small")
    )
    assert read_weights(tmp_path / "sealed") == read_weights(tmp_path / "cpu")
    assert figures(same) == figures(cpu)
    assert figures(small) == pytest.approx(figures(cpu), rel=1e-2)


@pytest.mark.parametrize(
    "line",
    [
        "quantize --type w3a16_asym --pure --group-size 8",
        "quantize --type w4a16 --group-size 8 --method awq",
        "quantize --type w4a16 --group-size 8 --method imatrix",
        "quantize --type w2a16 --group-size 8 --method rtn --recover 200",
        "prune --sparsity 2:4 --dtype fp8 --method sparsegpt",
    ],
)
def test_quantising(sealed, tmp_path, data, line):
    """Other batch sizes would round some weights the other way."""
    (command, *flags), model = line.split(), save_family("llama", tmp_path / "llama")
    for device in ("cpu", "sealed"):
        sealed(command, model, tmp_path / device, *flags, *data, "--device", device)
    assert read_weights(tmp_path / "sealed") == read_weights(tmp_path / "cpu")


def test_measuring_harm(sealed, tmp_path, data):
    """The small one has several batches for each probe, and several parts of the head."""
    words = ["quantize", save_quantizable("mixtral", tmp_path / "in"), tmp_path / "out.gguf", *data]
    words += ["--bits", 6, "--method", "rtn", "--force", "--device"]
    cpu, same, small = (
        sealed.json(*words, device)["budget"]["tensors"]
        for device in ("cpu", "sealed", "sealed:small")
    )
    assert same == cpu
    assert [t["harm"] for t in small] == pytest.approx([t["harm"] for t in cpu], rel=1e-2)


def test_a_model_writes_its_own_text(sealed, model, tmp_path):
    flags = ["--blocks", 1, "--heal", "--seq-len", 16, "--samples", 6]
    for device in ("cpu", "sealed"):
        sealed("drop", model, tmp_path / device, *flags, "--device", device)
    assert read_weights(tmp_path / "sealed") == read_weights(tmp_path / "cpu")


def least(sealed, words, option):
    """The option with the value that a refusal asks for."""
    error = sealed.refuses(*words, option, "300KB", code="too-little-memory", says=option)
    return [option, re.search(r"\d+MB", error["fix"])[0]]


@pytest.mark.parametrize(
    "line",
    [
        "eval",
        "score",
        "drop --count 1 --method loss --heal",
        "prune --sparsity 2:4",
        "shear --heads 4 --ffn 24 --hidden 40",
    ],
)
def test_hidden_states_spill_to_the_host_and_then_to_disk(sealed, model, tmp_path, line):
    command, *flags = line.split()
    flags += [*data_flags(tmp_path / "text.txt", 400), "--threads", 1, "--scratch", tmp_path]

    def words(name, device="sealed"):
        destination = [] if command in ("eval", "score") else [tmp_path / name]
        return [command, model, *destination, *flags, "--device", device]

    cpu = sealed.json(*words("cpu", "cpu"))
    flags += least(sealed, words("host"), "--device-memory")
    host = sealed.json(*words("host"))
    flags += least(sealed, words("disk"), "--memory")
    disk = sealed.json(*words("disk"))
    assert "kept in the host's memory" in notes(host, "spilling")
    assert "do not fit in --memory" in notes(disk, "spilling")
    assert figures(host) == figures(disk) == figures(cpu)
    if "destination" in cpu:
        weights = [read_weights(tmp_path / name) for name in ("cpu", "host", "disk")]
        assert weights[0] == weights[1] == weights[2]


def test_generating_with_weights_that_do_not_all_fit(sealed, model):
    words = ["generate", model, "--max-tokens", 9]
    report = sealed.json(*words, "--device", "sealed", "--device-memory", "300KB")
    assert "not all the weights fit" in notes(report, "spilling")
    assert results(report) == results(sealed.json(*words))


@pytest.mark.parametrize("line", ["prune --sparsity 2:4", "shear --heads 4 --ffn 24 --hidden 40"])
def test_a_cut_that_is_killed_resumes(sealed, faulty, model, data, tmp_path, line):
    command, *flags = line.split()
    flags += [*data, "--device", "sealed:small"]
    kill = faulty.environment(send("create=*/healing.[01]", signal.SIGKILL, 3))
    out, whole = tmp_path / "out", tmp_path / "whole"
    sealed(command, model, out, *flags, "--threads", 1, env=kill, status=-signal.SIGKILL)
    assert "healing after 2 of 3" in notes(sealed.json(command, model, out, *flags), "resumed")
    sealed(command, model, whole, *flags)
    assert snapshot(out) == snapshot(whole)


def test_work_is_not_resumed_on_another_device(sealed, faulty, model, data, tmp_path):
    words = ["prune", model, tmp_path / "out", "--sparsity", "2:4", *data, "--threads", 1]
    kill = faulty.environment(send("create=*/healing.[01]", signal.SIGKILL, 3))
    sealed(*words, "--device", "sealed:small", env=kill, status=-signal.SIGKILL)
    report = sealed.json(*words)
    assert notes(report, "not-resumed")
    assert not notes(report, "resumed")
