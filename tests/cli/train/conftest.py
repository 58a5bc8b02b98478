"""A tiny model that can be trained, and texts to train it on."""

import random

import pytest

from harness.cuts import save_runnable
from harness.llama import Llama


@pytest.fixture(scope="module")
def source(new_folder):
    return save_runnable(Llama(vocab_size=256, num_hidden_layers=2), new_folder("source"))


@pytest.fixture(scope="module")
def teacher(new_folder):
    return save_runnable(Llama(vocab_size=256, num_hidden_layers=1, seed=1), new_folder("teacher"))


@pytest.fixture(scope="module")
def texts(new_folder):
    """Two of 64 windows each, with no character in common."""
    folder, rng = new_folder("texts"), random.Random(0)
    for name, characters in {"letters": "abcdefgh", "digits": "0123456789"}.items():
        (folder / f"{name}.txt").write_text("".join(rng.choices(characters, k=64 * 16)))
    return folder / "letters.txt", folder / "digits.txt"


@pytest.fixture(scope="module")
def data(texts):
    return ["--data", texts[0], "--seq-len", 16]


@pytest.fixture(scope="module")
def domains(texts, data):
    return [*data, "--data", texts[1]]


@pytest.fixture
def out(tmp_path):
    """A destination whose parent holds nothing else."""
    (tmp_path / "parent").mkdir()
    return tmp_path / "parent/out"
