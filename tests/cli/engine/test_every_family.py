"""A family of each kind of arithmetic is run and cut here, so that `make sanitize` sees its code.
tests/interop judges the numbers."""

import math

import pytest

from harness.cuts import data_flags
from harness.doctor import finding
from harness.families import FAMILIES, NEWER, save_family
from harness.manual import SPAN, table

SAMPLES = 24
SUPPORT = {
    model_type: row
    for row in table("docs/families.md", "Running and cutting")
    for model_type in SPAN.findall(row["`model_type`"])
}


@pytest.fixture(scope="module", params=FAMILIES | NEWER)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def model(family, new_folder):
    return save_family(family, new_folder(family))


@pytest.fixture(scope="module")
def data(new_folder):
    return data_flags(new_folder("data") / "text.txt", SAMPLES)


def test_the_forward_pass(tonsor, model, data):
    report = tonsor.json("eval", model, "--against", model, *data[:-1], 4)
    assert math.log(256) < report["loss"] < 2 * math.log(256)
    assert report["kl_divergence"] == pytest.approx(0, abs=1e-6)


def test_generating_past_the_window(tonsor, model):
    report = tonsor.json("generate", model, "--prompt", "Once upon", "--max-tokens", 6)
    assert len(report["tokens"]) == 6


@pytest.mark.parametrize("command", ["drop", "prune", "shear"])
def test_a_healed_cut(tonsor, family, model, data, tmp_path, command):
    """On random text healing may not help, but it must run to its end."""
    flags = {"drop": ["--blocks", 2], "prune": ["--sparsity", "2:4"], "shear": ["--ffn", 24]}
    for column, more in ("Shear heads", ["--heads", 4]), ("Shear hidden", ["--hidden", 40]):
        flags["shear"] += more if SUPPORT[family][column] == "yes" else []
    out = tmp_path / "out"
    report = tonsor.json(command, model, out, *flags[command], "--heal", *data)
    if not report["healed"]:
        finding(report, "warning", "not-healed", "raise --samples")
    (held_out := tmp_path / "held-out.txt").write_bytes(data[1].read_bytes()[16 * (SAMPLES + 1) :])
    written = tonsor.json("eval", out, "--data", held_out, "--seq-len", 16)
    assert written["perplexity"] == pytest.approx(report["perplexity_after"], rel=1e-3)
