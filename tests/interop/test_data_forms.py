"""The same records give the same tokens, whichever real library wrote them in whichever form."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.llama import Llama
from harness.text import write_byte_tokenizer

DUCKDB = Path(sys.prefix, "duckdb/lib/libduckdb.so")
TEMPLATE = "{{ tools | tojson }}{% for message in messages %}{{ message | tojson }}{% endfor %}"

pytestmark = pytest.mark.skipif(
    not DUCKDB.exists(), reason="DuckDB needs micromamba, mamba or conda"
)


@pytest.fixture(autouse=True)
def _duckdb(monkeypatch):
    monkeypatch.setenv("TONSOR_DUCKDB", str(DUCKDB))


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    subprocess.run([sys.executable, Path(__file__).with_name("write_data.py"), folder], check=True)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_byte_tokenizer(
        Llama(vocab_size=256, eos_token_id=0).save(tmp_path_factory.mktemp("model") / "llama")
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return folder


def loss(tonsor, model, data, **options):
    report = tonsor.json("eval", model, "--data", data, "--seq-len", 16, "--threads", 1, **options)
    return report["loss"]


@pytest.mark.parametrize(("kind", "count"), [("texts", 9), ("chats", 4), ("ids", 8)])
def test_every_form_gives_the_same_tokens(tonsor, model, written, kind, count):
    wanted = loss(tonsor, model, written / f"{kind}.jsonl")
    found = {path.name: loss(tonsor, model, path) for path in (written / kind).iterdir()}
    assert len(found) == count
    assert found == dict.fromkeys(found, wanted)


def test_train_takes_each_mds_folder_as_a_domain(tonsor, model, written, tmp_path):
    shutil.copytree(written / "ids/uint16", data := tmp_path / "for_ft")
    shutil.copytree(data / "wiki", data / "eval_merge")
    options = ["--data", data, "--seq-len", 16, "--tokens", 64, "--teacher", model]
    domains = tonsor.json("train", model, tmp_path / "out", *options)["domains"]
    assert [domain["name"] for domain in domains] == ["book", "wiki"]


def test_parquet_through_a_pipe(tonsor, model, written):
    under = ["sh", "-c", 'cat "$0" | "$@"', written / "chats/nested.parquet"]
    wanted = loss(tonsor, model, written / "chats.jsonl")
    assert loss(tonsor, model, "-", under=under) == wanted


def test_duckdb_is_found_in_a_conda_environment(tonsor, model, written):
    env = {"TONSOR_DUCKDB": None, "CONDA_PREFIX": DUCKDB.parents[1]}
    assert loss(tonsor, model, written / "ids/list.parquet", env=env)


@pytest.mark.parametrize(
    ("name", "code", "says"),
    [
        ("pickled", "unsupported-data", "the encoding pkl"),
        ("brotli", "unsupported-data", "Brotli"),
        ("short", "bad-data", "16, 32 or 64 bits"),
    ],
)
def test_refuses_mds_that_it_cannot_be_sure_of(tonsor, model, written, name, code, says):
    tonsor.refuses("eval", model, "--data", written / name, code=code, says=says)


@pytest.mark.parametrize(
    ("form", "part", "code"),
    [
        ("binary.parquet", "binary.parquet", "corrupt"),
        ("frames.jsonl.zst", "frames.jsonl.zst", "truncated"),
        ("mds", "mds/shard.00001.mds", "truncated"),
        ("mds-zstd", "mds-zstd/shard.00001.mds.zstd", "truncated"),
    ],
)
def test_refuses_a_file_that_is_cut_short(tonsor, model, written, tmp_path, form, part, code):
    copy = shutil.copytree(written / "texts", tmp_path / "texts")
    (copy / part).write_bytes((copy / part).read_bytes()[:-3])
    tonsor.refuses("eval", model, "--data", copy / form, code=code, says=part)
