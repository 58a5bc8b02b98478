"""Removing experts, and what `score` says of them."""

import json
import signal
from xml.etree import ElementTree

import pytest

from harness.cuts import data_flags
from harness.families import save_family
from harness.faults import send
from harness.llama import read_config, read_weights, write_weights
from harness.program import codes, snapshot
from harness.quantize import Text, save_quantizable
from harness.tensors import Tensor

GROUPS, SIZE = 3, 4


@pytest.fixture(scope="module")
def grouped(new_folder):
    return save_family("deepseek_v3", new_folder("grouped"), n_routed_experts=GROUPS * SIZE)


@pytest.fixture(scope="module")
def scores(tonsor, grouped, new_folder):
    folder = new_folder("scores")
    flags = [*data_flags(folder / "text.txt"), "--plot", folder / "plot.svg"]
    return tonsor.json("score", grouped, *flags), folder / "plot.svg"


def test_the_default_keeps_the_best_of_each_group(tonsor, grouped, scores, data, out):
    report = tonsor.json("shear", grouped, out, "--experts", "50%", *data)
    wanted = []
    for layer in scores[0]["experts"]["contribution"]:
        groups = [range(first, first + SIZE) for first in range(0, len(layer), SIZE)]
        best = [sorted(group, key=layer.__getitem__)[SIZE // 2 :] for group in groups]
        wanted.append(sorted(expert for group in best for expert in group))
    assert report["kept_experts"] == wanted
    assert (report["shape_before"]["experts"], report["shape"]["experts"]) == (12, 6)
    assert read_config(out)["n_routed_experts"] == 6
    record = json.loads((out / "tonsor-cut.json").read_text())
    assert record["kept_experts"] == wanted
    assert "--experts 6 --heal" in record["command"]


@pytest.mark.parametrize(
    ("words", "code", "advice"),
    [
        ("--experts 7", "impossible", "--experts 6 or --experts 9"),
        ("--experts 3", "impossible", "pass --experts 6"),
        ("--experts 0", "impossible", "pass --experts 6"),
        ("--experts 15", "impossible", "fewer"),
        ("--experts 100%", "usage", "less of something"),
        ("--experts 1.5", "usage", "50%"),
        ("--experts 6 --keep 50%", "usage", "--keep"),
        ("--experts 6 --method shearing", "usage", "reap or expert-drop"),
        ("--experts 6 --learn-masks --tokens 1k", "usage", "--recover"),
        ("--ffn 20 --method reap", "usage", "--experts"),
    ],
)
def test_what_cannot_be_done_is_refused(tonsor, grouped, out, words, code, advice):
    assert advice in tonsor.refuses("shear", grouped, out, *words.split(), code=code)["fix"]


def test_a_dense_model_has_none_to_lose(tonsor, folder, out):
    error = tonsor.refuses("shear", folder, out, "--experts", "50%", code="impossible")
    assert "no experts" in error["message"]


def test_an_expert_that_gives_nothing_goes_first(tonsor, data, tmp_path, out):
    source = save_family("mixtral", tmp_path / "in")
    tensors = read_weights(source)
    for name, tensor in tensors.items():
        if ".experts.1.w2." in name:
            tensors[name] = Tensor(tensor.dtype, tensor.shape, bytes(len(tensor.data)))
    write_weights(source, tensors)
    report = tonsor.json("shear", source, out, "--experts", 3, "--no-heal", *data)
    assert report["kept_experts"] == [[0, 2, 3]] * 3


def test_healing_goes_by_the_routing_weights(tonsor, tmp_path, out):
    """Fitted as if each had a weight of 1, these would end further off than they began."""
    source = save_family("deepseek_v3", tmp_path / "in", routed_scaling_factor=12.0)
    flags = ["--sparsity", 0.5, "--include", "experts", *data_flags(tmp_path / "text.txt", 200)]
    unhealed, healed = tonsor.json("prune", source, out, *flags)["candidates"]
    assert healed["kl_divergence"] < unhealed["kl_divergence"]


def test_they_are_quantised_in_the_same_walk(tonsor, tmp_path):
    source = save_quantizable("mixtral", tmp_path / "in", num_local_experts=4)
    text, out = Text(tmp_path), tmp_path / "out.gguf"
    flags = ["--experts", 2, "--ffn", 64, "--dtype", "q4_0", *text.flags]
    report = tonsor.json("shear", source, out, *flags)
    assert report["kl_divergence"] == pytest.approx(text.divergence(tonsor, out, source), rel=1e-3)


def test_codes_stay_as_they_are_without_healing(tonsor, tmp_path, out):
    text, packed = Text(tmp_path), tmp_path / "packed"
    source = save_quantizable("mixtral", tmp_path / "in", num_local_experts=4)
    tonsor("convert", source, packed, "--dtype", "fp8")
    report = tonsor.json("shear", packed, out, "--experts", 2, "--method", "reap", *text.flags)
    assert "dequantized" not in codes(report, "warning")
    before, after = read_weights(packed), read_weights(out)
    name = "model.layers.2.block_sparse_moe.experts.{}.w2.weight"
    assert after[name.format(1)] == before[name.format(report["kept_experts"][2][1])]
    assert report["kl_divergence"] == pytest.approx(text.divergence(tonsor, out, packed), rel=1e-3)


def test_a_budget_tries_fewer_experts(tonsor, grouped, data, out):
    report = tonsor.json("shear", grouped, out, "--keep", "70%", "--no-heal", *data)
    assert report["trials"][-1]["shape"] == report["shape_before"] | {"experts": 6}
    assert report["parameters"] <= 0.7 * report["parameters_before"]


def test_it_resumes(faulty, grouped, data, tmp_path):
    flags, out = ["--experts", 6, *data], tmp_path / "resumed/out"
    for step in "scoring", "healing":
        kill = send(f"create=*/{step}.[01]", signal.SIGKILL, 3 if step == "scoring" else 2)
        faulty(kill, "shear", grouped, out, *flags, status=-signal.SIGKILL)
    for destination in (out, tmp_path / "whole/out"):
        faulty("", "shear", grouped, destination, *flags)
    assert snapshot(out.parent) == snapshot(tmp_path / "whole")


def test_score_shows_and_plots_each_expert(tonsor, grouped, scores, data):
    report, plot = scores
    shares = report["experts"]["share"]
    assert [sum(layer) for layer in shares] == pytest.approx([0, 3, 3])
    row = next(
        line for line in tonsor("score", grouped, *data).stdout.splitlines() if "0-11" in line
    )
    layer, _, columns, highest, *_ = row.split()
    assert (layer, len(columns), highest) == ("1", 12, f"{max(shares[1]):.1%}")
    assert columns[shares[1].index(max(shares[1]))] == "█"

    of_shares, _ = ElementTree.parse(plot).getroot().iterfind("{*}g")
    shades = [path.get("d") for path in of_shares if path.get("fill-opacity")]
    used = sum(share > 0 for layer in shares for share in layer)
    assert sum(shade.count("M") - 1 for shade in shades) == used
