"""The commands as functions: their results, their complaints, and stopping them."""

import logging
import os
import pickle
import signal
import threading
import warnings
from datetime import timedelta
from pathlib import Path

import pytest

import tonsor
from harness.llama import read_weights
from harness.program import codes, snapshot
from harness.tensors import write_sparse_safetensors

pytestmark = pytest.mark.usefixtures("_workplace")

TEXT, ON_TEXT = {"data": "text.txt", "seq_len": 32}, "--data text.txt --seq-len 32"
QUERIES = {
    "inspect --tensors --sparsity --from hf": {"tensors": True, "sparsity": True, "from_": "hf"},
    "doctor --deep": {"deep": True},
    f"eval {ON_TEXT} --samples 3 --against llama": TEXT | {"samples": 3, "against": "llama"},
    f"score {ON_TEXT} --memory 1GB": TEXT | {"memory": "1GB"},
    f"eval {ON_TEXT} --device CPU --precision bf16 --device-memory 1GB": (
        TEXT | {"device": "cpu", "precision": "torch.bfloat16", "device_memory": "1GB"}
    ),
    "generate --max-tokens 5 --temperature 2 --seed 7": {
        "max_tokens": 5,
        "temperature": 2,
        "seed": 7,
    },
}
WRITES = {
    "convert --dtype f16 --max-shard-size 50KB": {"dtype": "f16", "max_shard_size": "50KB"},
    "convert --mp 2 --checklist": {"mp": 2, "checklist": True},
    "drop --attn 0,2 --mlp 1 --compact": {"attn": range(0, 3, 2), "mlp": 1, "compact": True},
    f"drop --count 1 --no-heal {ON_TEXT}": TEXT | {"count": 1, "heal": False},
    f"drop --blocks 1-1 --heal {ON_TEXT}": TEXT | {"blocks": "1-1", "heal": True},
    f"prune --sparsity 0.25 --method wanda --include mlp --exclude up_ --exclude .0. {ON_TEXT}": (
        TEXT | {"sparsity": 0.25, "method": "wanda", "include": "mlp", "exclude": ["up_", ".0."]}
    ),
    f"drop --mlp 1 --recover 200 {ON_TEXT}": TEXT | {"mlp": 1, "recover": 200},
    f"train --tokens 128 --lr 0.01 --betas 0.5,0.9 --clip 0 --warmup 1 --teacher llama {ON_TEXT}": (
        TEXT
        | {"tokens": 128, "lr": 0.01, "betas": (0.5, 0.9), "clip": 0, "warmup": 1}
        | {"teacher": "llama"}
    ),
    f"shear --ffn 40 --learn-masks --tokens 128 --method shearing --lr 0.01 {ON_TEXT}": (
        TEXT | {"ffn": 40, "learn_masks": True, "tokens": 128, "method": "shearing", "lr": 0.01}
    ),
    f"quantize --bits 14.5 --method rtn {ON_TEXT}": TEXT | {"bits": 14.5, "method": "rtn"},
    f"shrink --size 40% --no-heal {ON_TEXT}": TEXT | {"size": "40%", "heal": False},
    f"shear --layers 2 --ffn 40 --heads 3 --kv-heads 1 --hidden 36 {ON_TEXT}": (
        TEXT | {"layers": 2, "ffn": 40, "heads": 3, "kv_heads": 1, "hidden": 36}
    ),
}


def untimed(report):
    return {k: v for k, v in report.items() if not k.endswith(("forecast", "second", "seconds"))}


def unrecorded(folder):
    """Its files, but for the record of a cut, which has timings."""
    return {name: data for name, data in snapshot(folder).items() if name != "tonsor.json"}


@pytest.mark.filterwarnings("ignore::tonsor.TonsorWarning")
@pytest.mark.parametrize("line", QUERIES)
def test_a_function_reports_what_its_command_does(command, line):
    name, *options = line.split()
    report = getattr(tonsor, name)("llama", **QUERIES[line])
    assert untimed(report) == untimed(command.json(name, "llama", *options))


@pytest.mark.filterwarnings("ignore::tonsor.TonsorWarning")
@pytest.mark.parametrize("line", WRITES)
def test_a_function_writes_what_its_command_does(command, line):
    name, *options = line.split()
    getattr(tonsor, name)("llama", "ours", **WRITES[line])
    command(name, "llama", "theirs", *options)
    assert unrecorded("ours") == unrecorded("theirs")


def test_experts_are_a_count_or_a_share():
    for experts in 2, 0.5, "50%":
        with pytest.raises(tonsor.Error, match="no experts"):
            tonsor.shear("llama", "ours", experts=experts, method="reap")


def test_devices_are_listed_and_checked(command):
    assert tonsor.devices() == command.json("devices")
    assert tonsor.devices(check=True, device="cpu", threads=1)["passed"]
    with pytest.raises(tonsor.Error, match="abacus"):
        tonsor.devices(device="abacus")


def test_no_is_an_answer_and_not_an_error():
    tonsor.prune("llama", "sparse", "2:4", method="magnitude")
    assert not tonsor.diff("llama", "sparse", save_update="update.pt")["equal"]
    tonsor.patch("llama", "again", Path("update.pt"))
    assert read_weights(Path("again")) == read_weights(Path("sparse"))
    os.truncate("again/model.safetensors", 9000)
    assert codes(tonsor.doctor("again"), "error") == ["truncated"]


@pytest.mark.filterwarnings("ignore::tonsor.TonsorWarning")
def test_train():
    Path("other.txt").write_text(Path("text.txt").read_text()[::-1])
    data, losses = {"text.txt": 3, "other.txt": 1}, {"text": 5, "other": 4.5}
    options = {"data": data, "reference_loss": losses, "seq_len": 16, "batch_tokens": 16}
    report = tonsor.train("llama", "out", time=timedelta(microseconds=10), **options)
    assert {each["name"]: each["reference_loss"] for each in report["domains"]} == losses
    with pytest.raises(tonsor.Error, match='tokens="10M"'):
        tonsor.train("llama", "again", **options)


@pytest.mark.parametrize("size", ["0.1MB", 100_000, 1e5, "100000", "50%", 0.5, "0.5"])
def test_a_size_is_bytes_or_a_share(size):
    report = tonsor.shrink("llama", "out", size, dry_run=True, **TEXT)
    is_share = size in ("50%", 0.5, "0.5")
    assert report["max_bytes"] == (report["weight_bytes_before"] // 2 if is_share else 100_000)


def test_quantize():
    flags = {"method": "imatrix", "group_size": 8, "seq_len": 16, "samples": 4}
    report = tonsor.quantize("llama", "out", "w4a16", save_imatrix=Path("imatrix"), **flags)
    assert (report["quantizer"], report["group_size"]) == ("imatrix", 8)
    assert Path("imatrix").exists()
    with pytest.raises(tonsor.Error, match='type="w4a16"'):
        tonsor.quantize("llama", "again")


def test_an_error_carries_its_findings_even_to_another_process():
    with pytest.raises(tonsor.Error) as raised:
        tonsor.drop("llama", "out", blocks=[7])
    error = pickle.loads(pickle.dumps(raised.value))
    assert (error.code, error.findings[0].fix) == ("impossible", "choose from 0 to 2")
    assert str(error) == f"{error.findings[0].message}\n  fix: choose from 0 to 2"


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"dtpye": "f16"}, TypeError),
        ({"set": {"rope_theta": {1}}}, TypeError),
        ({"layers": 1.5}, TypeError),
        ({"layers": 0}, ValueError),
        ({"layers": 2**64 + 1}, ValueError),
        ({"seed": -1}, ValueError),
        ({"memory": "lots"}, ValueError),
        ({"data": "text.txt\0.gz"}, ValueError),
    ],
)
def test_what_c_would_misread_is_refused(options, kind):
    with pytest.raises(kind):
        tonsor.shear("llama", "out", ffn=8, **options)


def test_warnings_point_at_the_caller_and_notes_are_logged(caplog):
    with pytest.warns(tonsor.TonsorWarning, match="rope_thetta") as caught:
        tonsor.open("llama", set={"rope_thetta": 1})
    assert (caught[0].message.code, caught[0].filename) == ("unknown-key", __file__)
    with caplog.at_level(logging.INFO, "tonsor"):
        report = tonsor.prune("llama", "out", 0.5, method="magnitude")
    assert codes(report, "note")
    assert len(caplog.records) == len(codes(report, "note"))


def test_callbacks_come_on_the_calling_thread():
    steps, pieces, threads = [], [], set()

    def recorder(calls):
        return lambda *arguments: (calls.append(arguments), threads.add(threading.get_ident()))

    written = tonsor.convert("llama", "out", progress=recorder(steps), threads=4)["bytes"]
    assert (steps[0], steps[-1]) == (("writing", 0, written), ("writing", written, written))
    text = tonsor.generate("llama", "Hi", max_tokens=9, on_text=recorder(pieces))["text"]
    assert "".join(piece for (piece,) in pieces) == text != ""
    assert threads == {threading.get_ident()}


def test_the_bar_shows_and_clears(capsys):
    tonsor.convert("llama", "out", progress=True)
    *_, last, cleared, _ = capsys.readouterr().err.split("\r")
    assert last == f"writing [{'#' * 30}] 100%"
    assert cleared == " " * len(last)


def test_a_callback_that_cannot_be_called_stops_the_job():
    with pytest.raises(TypeError, match="not callable"):
        tonsor.convert("llama", "out", progress="bar")
    assert not Path("out").exists()


def test_a_warning_made_an_error_stops_the_job():
    before = snapshot(".")
    with warnings.catch_warnings():
        warnings.simplefilter("error", tonsor.TonsorWarning)
        with pytest.raises(tonsor.TonsorWarning):
            tonsor.convert("llama", "out", set={"rope_thetta": 1})
    assert snapshot(".") == before


def test_ctrl_c_cancels_and_leaves_nothing():
    """The signal comes while the caller waits for a job that has a gigabyte to write."""
    write_sparse_safetensors(Path("big.safetensors"), {"t": ("u8", (1 << 30,))})
    before, threads = sorted(os.listdir()), threading.active_count()
    presser = threading.Thread(target=os.kill, args=(os.getpid(), signal.SIGINT))

    def progress(_task, done, _total):
        if not done:
            presser.start()

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # ignored under `&`
    try:
        with pytest.raises(KeyboardInterrupt):
            tonsor.convert("big.safetensors", "out.pt", progress=progress)
    finally:
        signal.signal(signal.SIGINT, handler)
    presser.join()
    assert (sorted(os.listdir()), threading.active_count()) == (before, threads)
