"""Fixtures for both suites: the program under test and the specimens."""

import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness.program import Program  # noqa: E402


@pytest.fixture(scope="session")
def tonsor():
    """The program that $TONSOR names; by default, the one that `make` builds."""
    path = Path(os.environ.get("TONSOR") or Path(__file__).parent.parent / "build/tonsor")
    if not path.is_file():
        pytest.exit(f"{path} does not exist: run `make`, or set TONSOR", returncode=2)
    return Program(path.resolve())


@pytest.fixture(scope="session")
def shared():
    """A folder of real models, vocabularies and text that is not part of the repository."""
    if not os.environ.get("TONSOR_SHARED"):
        pytest.skip("TONSOR_SHARED is not set")
    return Path(os.environ["TONSOR_SHARED"]).resolve()


@pytest.fixture(scope="session")
def specimens(shared):
    return shared / "specimens"
