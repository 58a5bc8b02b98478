"""Published models, fetched by name, and the specimens."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from transformers.utils import cached_file

import judge
from judge import GPT2, SMOLLM2

TEXT = "Shear the llama, naïvely: 1234 🦙\n"


def original(name):
    """The folder that transformers itself downloads, and the logits that it computes from it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return Path(cached_file(name, "config.json")).parent, judge.logits_of(model.eval())


def tokens(source):
    return transformers.AutoTokenizer.from_pretrained(source)(TEXT).input_ids


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_hub_model_to_bin_shards_and_back(tonsor, tmp_path, assert_logits, request, name):
    if name == SMOLLM2:
        request.getfixturevalue("smollm2")
    shards, back = tmp_path / "shards", tmp_path / "back"
    tonsor("convert", name, shards, "--to", "hf-bin", "--max-shard-size", "200MB", "--no-sync")
    tonsor("convert", shards, back, "--no-sync")
    tonsor("diff", name, back)

    source, logits = original(name)
    wanted, found = judge.weights(source), judge.weights(shards)
    assert len(list(shards.glob("pytorch_model-*.bin"))) > 1
    assert set(found) - set(wanted) <= {"lm_head.weight"}
    judge.assert_same_bits({key: found[key] for key in wanted}, wanted)
    judge.assert_same_bits(judge.weights(back), wanted)
    for folder in (shards, back):
        assert_logits(folder, logits)
        assert tokens(folder) == tokens(name)


@pytest.mark.usefixtures("smollm2")
def test_hub_llama_to_composer_and_back(tonsor, tmp_path, assert_logits):
    composer, back = tmp_path / "composer.pt", tmp_path / "back"
    assert "100000" in tonsor("convert", SMOLLM2, composer, "--to", "composer").stderr  # RoPE base
    tonsor("convert", composer, back)

    source, logits = original(SMOLLM2)
    state = judge.load_torch(composer)
    assert state["model.transformer.blocks.29.attn.wk.weight"].shape == (576, 576)
    judge.assert_same_bits(judge.weights(back), judge.weights(source))
    assert_logits(back, logits)
    assert tokens(back) == tokens(SMOLLM2)
    for file in ("config.json", "generation_config.json", "tokenizer_config.json"):
        assert json.loads((back / file).read_text()) == json.loads((source / file).read_text())


@pytest.fixture(scope="module")
def reference(specimens):
    return specimens / "stories260k"


@pytest.mark.parametrize(
    ("specimen", "needs_like"),
    [
        ("hf-both-formats", False),
        ("hf-both-formats/pytorch_model-00002-of-00002.bin", False),
        ("composer-bare", True),
        ("torch-oddities/legacy.bin", True),
        ("torch-oddities/strided-views.pt", True),
    ],
)
def test_specimen_is_the_reference_bit_for_bit(
    tonsor, tmp_path, assert_logits, specimens, reference, specimen, needs_like
):
    flags = ["--like", reference] if needs_like else []
    tonsor("convert", specimens / specimen, tmp_path / "out", *flags)
    judge.assert_same_bits(judge.weights(tmp_path / "out"), judge.weights(reference))
    assert_logits(tmp_path / "out", judge.logits(reference))
    tonsor("diff", specimens / specimen, reference, *flags)


def test_bare_specimen_cannot_tell_its_head_count(tonsor, tmp_path, specimens):
    tonsor.refuses("convert", specimens / "composer-bare", tmp_path / "out", says="--like")
    assert not list(tmp_path.iterdir())


def test_trainer_specimen_has_the_reference_logits(
    tonsor, tmp_path, assert_logits, specimens, reference
):
    run = specimens / "composer-trainer"
    tonsor("convert", run, tmp_path / "like", "--like", reference)
    tonsor("convert", run, tmp_path / "set", "--set", "rms_norm_eps=1e-5")
    for folder in ("like", "set"):
        assert_logits(tmp_path / folder, judge.logits(reference))
