"""Fixtures for the quick suite, which runs offline and without PyTorch."""

import os
import tempfile

import pytest

from harness.faults import Faulty
from harness.llama import Llama


@pytest.fixture(scope="session")
def hub_homes(tmp_path_factory):
    """They are kept apart, since pytest lists all of its own folders whenever it makes one."""
    return tmp_path_factory.mktemp("hub-homes")


@pytest.fixture(autouse=True)
def _own_hub_cache(monkeypatch, hub_homes):
    """Keeps the user's token and cache, and the network, out of every test."""
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGINGFACE_", "HUGGING_FACE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", tempfile.mkdtemp(dir=hub_homes))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def llama():
    """A tiny random Llama in memory, for the test to change and save."""
    return Llama()


@pytest.fixture
def folder(llama, tmp_path):
    """The same Llama as a Hugging Face folder."""
    return llama.save(tmp_path / "llama")


@pytest.fixture(scope="session")
def faulty(tonsor):
    """The program, with faults in its system calls."""
    program = Faulty(tonsor)
    if not program.shim.exists():
        pytest.skip(f"{program.shim} is not built: configure with -DTONSOR_TESTS=ON")
    return program
