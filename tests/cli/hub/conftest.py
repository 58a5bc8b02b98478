"""A stand-in for the hub on loopback, a model on it, and that model's places in the cache."""

import os
import socket
from pathlib import Path

import pytest

from harness.faults import NO_SLEEP
from harness.hub import (
    ENTRY,
    NAME,
    PROXY_VARIABLES,
    WEIGHTS,
    Hub,
    blob_name,
    files_in,
)


@pytest.fixture
def hub(monkeypatch):
    for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", *PROXY_VARIABLES):
        monkeypatch.delenv(name, raising=False)
    with Hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture
def _no_sleep(faulty, monkeypatch):
    """The pauses between tries pass on the program's clock only."""
    for name, value in faulty.environment(NO_SLEEP).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def files(folder):
    return files_in(folder) | {"README.md": b"A tiny model.\n", "merges.txt": b""}


@pytest.fixture
def commit(hub, files):
    return hub.publish(NAME, files)


@pytest.fixture
def entry():
    return Path(os.environ["HF_HOME"], "hub", ENTRY)


@pytest.fixture
def blob(entry, files):
    return entry / "blobs" / blob_name(WEIGHTS, files[WEIGHTS])


@pytest.fixture
def partial(blob):
    blob.parent.mkdir(parents=True)
    return blob.with_suffix(".incomplete")


@pytest.fixture
def nowhere():
    """An address of our own that refuses connections."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"
