"""A cut of a model on the hub refuses what it can before it fetches the weights."""

import pytest

from harness.hub import NAME, files_in
from harness.llama import read_config


@pytest.mark.usefixtures("commit")
@pytest.mark.parametrize(
    "words",
    [
        "prune",
        "shear",
        "drop --blocks 1-",
        "drop --count some",
        "drop --count 1 --method best",
        "drop --count 1 --data missing.txt",
        "drop --count 1 --scores missing.json",
        "shear --keep 75",
        "shear --keep 75% --mp 2 --to gguf",
        "prune --sparsity 0.5 --save-update taken.pt",
    ],
)
def test_options_that_suit_no_model(tonsor, hub, tmp_path, words):
    (tmp_path / "taken.pt").touch()
    command, *flags = words.split()
    tonsor.refuses(command, NAME, "out", *flags, cwd=tmp_path)
    assert not hub.requests


@pytest.mark.usefixtures("commit")
@pytest.mark.parametrize(
    ("words", "says"),
    [
        ("drop --compact", "nothing to drop"),
        ("drop --blocks 3", "only 3"),
        ("drop --count 3", "between 1 and 2"),
        ("prune --sparsity 0.5 --include lm_head", "matches no matrix"),
        ("shear --ffn 57", "more than the model's 56"),
        ("quantize --bits 2 --to gguf", "no choice of types"),
        ("shrink --size 1kB --to gguf", "cannot be brought down"),
        ("shear --masks", "no L0 masks"),
    ],
)
def test_options_that_do_not_suit_its_headers(tonsor, hub, tmp_path, words, says):
    command, *flags = words.split()
    tonsor.refuses(command, NAME, tmp_path / "out", *flags, says=says)
    assert not hub.whole_downloads


def test_no_choice_is_for_a_model_that_has_dropped_sublayers(tonsor, hub, llama, tmp_path):
    hub.publish(NAME, files_in(llama.save(tmp_path / "bin", "bin")))
    tonsor.refuses("drop", NAME, tmp_path / "out", says="nothing to drop")
    assert "pytorch_model.bin" not in hub.downloaded

    tonsor("drop", tmp_path / "bin", compact := tmp_path / "compact", "--attn", 1, "--compact")
    hub.publish(NAME, files_in(compact))
    tonsor("drop", NAME, tmp_path / "out")
    assert "auto_map" not in read_config(tmp_path / "out")
