"""Tiny models whose rows are whole blocks, and text to quantise them on."""

import functools
import re

import pytest

from harness.quantize import Text, save_quantizable


@pytest.fixture(scope="package")
def text(tmp_path_factory):
    return Text(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="package")
def source(tmp_path_factory):
    @functools.cache
    def of(family="llama", **settings):
        return save_quantizable(family, tmp_path_factory.mktemp(family), **settings)

    return of


@pytest.fixture
def run(tonsor, text, tmp_path):
    """Runs a cut, holds its figures to the file that it wrote, and returns its report."""

    def cut(model, words, name="out"):
        command, *flags = words.split()
        is_gguf = any(re.match(r"i?q\d|gguf", flag.lower()) for flag in flags)
        out = tmp_path / (f"{name}.gguf" if is_gguf else name)
        report = tonsor.json(command, model, out, *flags, *text.flags, "--no-sync", "--threads", 1)
        divergence = text.divergence(tonsor, out, model)
        assert report["kl_divergence"] == pytest.approx(divergence, rel=2e-5, abs=1e-7)
        assert report["weight_bytes"] == tonsor.json("inspect", out)["bytes"]
        return report

    return cut
