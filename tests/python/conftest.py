"""Fixtures for the module's own suite, which runs offline and without NumPy or PyTorch."""

import pytest

from harness.llama import Llama
from harness.text import write_byte_tokenizer, write_random_text


@pytest.fixture(scope="session")
def command(tonsor):
    """The program, under a name that does not hide the module."""
    return tonsor


@pytest.fixture
def llama():
    return Llama(vocab_size=256)


@pytest.fixture
def _workplace(llama, tmp_path, monkeypatch):
    """A current folder that holds llama/ and text.txt, and no way to the hub."""
    write_byte_tokenizer(llama.save(tmp_path / "llama"))
    write_random_text(tmp_path / "text.txt", 1024)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf-home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
