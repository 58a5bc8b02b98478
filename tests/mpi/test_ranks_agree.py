"""Several ranks come to what one process does."""

import math
import random
import re
import shutil
from dataclasses import replace

import pytest

from harness.faults import NO_KERNEL_COPY, limit
from harness.llama import Llama, read_weights
from harness.program import codes, snapshot
from harness.quantize import save_quantizable
from harness.tasks import task_flags
from harness.tensors import Tensor
from harness.text import write_byte_tokenizer

FUSE = 0x65735546


@pytest.fixture
def alone(tmp_path):
    return tmp_path / "alone/out"


@pytest.fixture
def data(text):
    return ["--data", text, "--seq-len", 16]


@pytest.mark.parametrize(
    "options",
    [
        "--max-shard-size 60KB",
        "--to composer",
        "--to meta --mp 2 --checklist",
        "--to gguf --dtype f16",
        "--to hf-bin --dtype fp8",
    ],
)
def test_a_conversion_has_the_same_bytes(tonsor, ranks, model, out, alone, options):
    one = tonsor.json("convert", model, alone, *options.split())
    many = ranks.json("convert", model, out, *options.split())
    assert snapshot(out.parent) == snapshot(alone.parent)
    assert many == one | {"destination": str(out)}


def writes_of(ranks, rules, logs, *args):
    """Runs it with each rank's rules, and returns for each the path of every write."""
    for rank, own in enumerate(rules):
        ranks = ranks.failing(rank, NO_KERNEL_COPY + own)
        ranks = ranks.where(rank, f"export FAULT_LOG={logs}/{rank}.log")
    ranks(*args)
    texts = [(logs / f"{rank}.log").read_text() for rank in range(len(rules))]
    return [re.findall(r"^pwrite\t(.*/new\b.*)", text, re.MULTILINE) for text in texts]


def test_each_rank_writes_a_part_of_one_file(ranks, model, out, tmp_path):
    writes = writes_of(ranks, [""] * 3, tmp_path, "convert", model, out, "--to", "safetensors")
    assert all(0 < len(own) < len(read_weights(model)) for own in writes)


def test_files_stay_whole_if_one_rank_does_not_know_the_file_system(
    tonsor, ranks, model, out, alone, tmp_path
):
    options = ["--to", "hf-bin", "--max-shard-size", "60KB"]
    rules = ["", "", limit("statfs", FUSE)]
    files = list(map(set, writes_of(ranks, rules, tmp_path, "convert", model, out, *options)))
    assert all(files)
    assert sum(map(len, files)) == len(list(out.iterdir()))
    tonsor("convert", model, alone, *options)
    assert snapshot(out.parent) == snapshot(alone.parent)


def test_a_rank_may_read_a_copy_of_the_source(tonsor, ranks, model, out, alone, tmp_path):
    shutil.copytree(model, tmp_path / "copy")
    ranks.where(1, f"cd {tmp_path}/copy")("convert", ".", out, cwd=model)
    tonsor("convert", model, alone)
    assert snapshot(out) == snapshot(alone)


@pytest.mark.parametrize("samples", [29, 2])
def test_eval(tonsor, ranks, model, data, out, samples):
    tonsor("drop", model, out, "--blocks", 1)
    words = ["eval", out, "--against", model, *data, "--samples", samples]
    one, many = tonsor.json(*words), ranks.json(*words)
    assert many["windows"] == samples
    for field in ("perplexity", "kl_divergence", "top1_agreement", "acceptance_rate"):
        assert many[field] == pytest.approx(one[field], rel=1e-12)


@pytest.mark.parametrize("count", [9, 1])  # the second leaves a rank with nothing
def test_tasks(tonsor, ranks, model, out, tmp_path, count):
    words = ["eval", model, "--against", model, *task_flags(tmp_path, ["piqa"], count)]
    one = tonsor.json(*words, "--save-items", tmp_path / "alone")
    assert ranks.json(*words, "--save-items", out)["tasks"] == one["tasks"]
    assert snapshot(out.parent) == {out.name: (tmp_path / "alone").read_bytes()}


def test_score_on_the_models_own_text(tonsor, ranks, model):
    words = ["score", model, "--seq-len", 16, "--samples", 7]
    one, many = tonsor.json(*words), ranks.json(*words)
    assert many["calibration"] == one["calibration"] | {"processes": 3}
    for kind, scores in one["similarity"].items():
        assert many["similarity"][kind] == pytest.approx(scores, rel=1e-12)


@pytest.fixture
def compare_cuts(tonsor, ranks, data, out, alone):
    def compare(source, command, *options):
        one = tonsor.json(command, source, alone, *options, *data)
        many = ranks.json(command, source, out, *options, *data)
        assert many["healed"] == one["healed"]
        assert codes(many, "warning") == codes(one, "warning")
        for field in ("perplexity_before", "perplexity_after", "kl_divergence"):
            assert many[field] == pytest.approx(one[field], rel=1e-4)
        tonsor("diff", alone, out, "--atol", 1e-4)

    return compare


@pytest.mark.parametrize(
    ("words", "samples"),
    [
        ("drop --count 1 --method consecutive --heal", 25),
        ("drop --count 1 --method loss --heal", 25),
        ("prune --sparsity 2:4 --method wanda", 2),
        ("prune --sparsity 0.5 --method sparsegpt", 25),
        ("shear --ffn 40 --heads 4 --hidden 40", 25),
        ("shear --keep 70%", 25),
        ("shear --layers 2 --hidden 42", 2),
    ],
)
def test_a_cut(compare_cuts, model, words, samples):
    compare_cuts(model, *words.split(), "--samples", samples)


@pytest.mark.parametrize("words", ["--samples 25", "--samples 2 --method reap"])
def test_fewer_experts(compare_cuts, tmp_path, words):
    mixture = save_quantizable("mixtral", tmp_path / "mixture", num_local_experts=4)
    compare_cuts(mixture, "shear", "--experts", 2, *words.split())


@pytest.mark.parametrize("windows", [2, 7])  # the first leaves a rank with nothing
def test_training(tonsor, ranks, model, text, data, out, alone, tmp_path, windows):
    (other := tmp_path / "other.txt").write_bytes(text.read_bytes()[::-1])
    flags = [*data, "--data", other, "--reference-loss", "text=5", "--reference-loss", "other=6"]
    flags += ["--tokens", 6 * 16 * windows, "--batch-tokens", 16 * windows, "--lr", 1e-3]
    one, many = tonsor.json("train", model, alone, *flags), ranks.json("train", model, out, *flags)
    assert many["curve"]["losses"] == pytest.approx(one["curve"]["losses"], rel=1e-5)
    for field in ("proportion", "loss", "tokens"):
        wanted = [each[field] for each in one["domains"]]
        assert [each[field] for each in many["domains"]] == pytest.approx(wanted, rel=1e-4)
    tonsor("diff", alone, out, "--atol", 1e-4)


def test_recovery(tonsor, ranks, model, data, out, alone):
    flags = ["--ffn", 40, "--recover", "1k", *data, "--samples", 25]
    one, many = tonsor.json("shear", model, alone, *flags), ranks.json("shear", model, out, *flags)
    losses = one["recovery"]["curve"]["losses"]
    assert many["recovery"]["curve"]["losses"] == pytest.approx(losses, rel=1e-3)
    divergences = [each["kl_divergence"] for each in one["candidates"]]
    assert [each["kl_divergence"] for each in many["candidates"]] == pytest.approx(
        divergences, 1e-3
    )


def test_learning_masks(tonsor, ranks, model, data, out, alone):
    """Each rank draws masks of its own, as each micro-batch does, so the runs are only alike."""
    flags = [
        "--ffn",
        "40",
        "--learn-masks",
        "--method",
        "shearing",
        "--tokens",
        "4k",
        "--batch-tokens",
        "48",
    ]
    one, many = (
        program.json("shear", model, to, *flags, *data)["learning"]["masks"]["ffn"]
        for program, to in ((tonsor, alone), (ranks, out))
    )
    assert many["expected_sparsity"] == pytest.approx(one["expected_sparsity"], abs=0.05)
    assert many["expected_sparsity"] == pytest.approx(many["target_sparsity"], abs=0.05)
    assert read_weights(out)["model.layers.0.mlp.up_proj.weight"].shape[0] == 40


def test_training_that_diverges_keeps_one_copy(ranks, model, data, out):
    flags = "--tokens 2k --batch-tokens 48 --lr 0.001 --weight-decay 31000 --save-interval 1"
    error = ranks.refuses("train", model, out, *data, *flags.split(), code="not-finite")
    (kept,) = out.parent.iterdir()
    assert error["message"].endswith(str(kept))


@pytest.mark.parametrize("sparsity", ["0.5 --method admm", "2:4"])
def test_more_ranks_than_outputs(compare_cuts, tmp_path, sparsity):
    narrow = Llama(vocab_size=256, intermediate_size=2, num_hidden_layers=1)
    folder = write_byte_tokenizer(narrow.save(tmp_path / "narrow"))
    compare_cuts(folder, "prune", "--sparsity", *sparsity.split(), "--samples", 25)


@pytest.mark.parametrize("method", ["rtn", "imatrix", "awq", "gptq-search --heal"])
def test_quantising(tonsor, ranks, model, data, out, alone, method):
    """The moments differ in their last bits, which may round a few weights the other way."""
    flags = ["--type", "w4a16_asym", "--pure", "--group-size", 8, "--method", *method.split()]
    flags += [*data, "--samples", 25, "--save-imatrix"]
    one = tonsor.json("quantize", model, alone, *flags, alone.with_name("imatrix"))
    many = ranks.json("quantize", model, out, *flags, out.with_name("imatrix"))
    assert many["kl_divergence"] == pytest.approx(one["kl_divergence"], rel=0.05)
    assert method != "rtn" or read_weights(out) == read_weights(alone)
    tonsor("diff", alone.with_name("imatrix"), out.with_name("imatrix"), "--rtol", 1e-5)


@pytest.mark.parametrize("windows", [2, 25])
def test_measuring_harm(tonsor, ranks, data, out, alone, tmp_path, windows):
    """Two windows leave a rank idle."""
    flags = ["--bits", 6, "--to", "gguf", "--method", "rtn", *data, "--samples", windows]
    model = save_quantizable("mixtral", tmp_path / "in")
    one, many = (
        program.json("quantize", model, to, *flags)["budget"]["tensors"]
        for program, to in ((tonsor, alone), (ranks, out))
    )
    assert [t["harm"] for t in many] == pytest.approx([t["harm"] for t in one], rel=1e-3)
    assert snapshot(out.parent) == snapshot(alone.parent)


def test_quantising_with_more_ranks_than_outputs(compare_cuts, tmp_path):
    narrow = Llama(vocab_size=256, intermediate_size=2, num_hidden_layers=1)
    folder = write_byte_tokenizer(narrow.save(tmp_path / "narrow"))
    compare_cuts(folder, "quantize", "--type", "fp8", "--method", "awq", "--samples", 25)


def test_ranks_shrink_to_the_same_shape(tonsor, ranks, data, alone, out, tmp_path):
    """Candidates are tried, and the leader's clock leaves no time to distil."""
    flags = ["--size", "14%", "--to", "gguf", *data, "--samples", 12, "--time", "0.001s"]
    model = save_quantizable("llama", tmp_path / "in")
    one, many = (
        tonsor.json("shrink", model, alone, *flags),
        ranks.json("shrink", model, out, *flags),
    )
    assert (many["shape"], many["dropped"]) == (one["shape"], one["dropped"])
    assert many["kl_divergence"] == pytest.approx(one["kl_divergence"], rel=0.1)


@pytest.mark.parametrize("broken", [0, 128])
def test_healing_with_an_idle_rank(tonsor, ranks, text, out, alone, tmp_path, broken):
    """Two windows for three ranks. Where random tokens find broken rows, all three give up."""
    llama, name = Llama(vocab_size=256), "model.embed_tokens.weight"
    values = llama.tensors[name].values[: (256 - broken) * 48] + [math.nan] * broken * 48
    llama.tensors[name] = Tensor.of(values, shape=(256, 48))
    folder = write_byte_tokenizer(llama.save(tmp_path / "in"))
    flags = ["--blocks", 1, "--heal", "--data", text, "--seq-len", 128, "--samples", 2]
    one, many = tonsor.json("drop", folder, alone, *flags), ranks.json("drop", folder, out, *flags)
    assert any("broke down" in each["message"] for each in many["findings"]) == bool(broken)
    assert many["healed"] == one["healed"] == (not broken)
    assert many["perplexity_after"] == pytest.approx(one["perplexity_after"], rel=1e-4)


def test_experts_that_some_ranks_never_use(compare_cuts, tmp_path):
    experts = {"num_local_experts": 12, "num_experts_per_tok": 1, "num_hidden_layers": 1}
    mixtral = Llama(vocab_size=256, model_type="mixtral", **experts)
    mixtral.config["architectures"] = ["MixtralForCausalLM"]
    block, rng = "model.layers.0.block_sparse_moe", random.Random(0)
    mixtral.tensors[f"{block}.gate.weight"] = Tensor.random(rng, (12, 48), "f32")
    for dense, name in (("gate", "w1"), ("down", "w2"), ("up", "w3")):
        shape = mixtral.tensors.pop(f"model.layers.0.mlp.{dense}_proj.weight").shape
        for i in range(12):
            mixtral.tensors[f"{block}.experts.{i}.{name}.weight"] = Tensor.random(rng, shape, "f32")
    folder = write_byte_tokenizer(mixtral.save(tmp_path / "mixtral"))
    compare_cuts(folder, "prune", "--sparsity", 0.5, "--method", "wanda", "--samples", 3)


def test_a_cut_can_be_made_again(ranks, model, data, out, alone):
    for destination in (out, alone):
        ranks("prune", model, destination, "--sparsity", 0.5, *data, "--samples", 25)
    assert snapshot(out) == snapshot(alone)


def test_a_job_that_is_not_shared_runs_once(tonsor, ranks, model, out):
    tonsor("convert", model, out, "--dtype", "bf16")
    for words, status in ((["diff", model, out, "--logits"], 1), (["--help"], 0)):
        assert ranks(*words, status=status).stdout == tonsor(*words, status=status).stdout


def test_a_team_of_one(tonsor, ranks, model, data, out, alone):
    for program, destination in ((replace(ranks, count=1), out), (tonsor, alone)):
        program("drop", model, destination, "--count", 1, *data, "--samples", 25)
    assert snapshot(out) == snapshot(alone)
