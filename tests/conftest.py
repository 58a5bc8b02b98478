"""Fixtures for both suites: the program under test and the specimens."""

import itertools
import os
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness")

from harness.program import Program  # noqa: E402

EVERY_CASE = {"container", "data", "tokenizer", "test_every_family.py"}


def pytest_addoption(parser):
    parser.addoption(
        "--two-cases",
        action="store_true",
        help=f"run only the first and the last case of each test, except in {sorted(EVERY_CASE)}",
    )


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--two-cases"):
        return
    sampled = [item for item in items if EVERY_CASE.isdisjoint(item.path.parts[-2:])]
    tests = itertools.groupby(sampled, key=lambda item: item.function)
    left_out = {case for _, cases in tests for case in list(cases)[1:-1]}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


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
