"""Tokenizers that transformers 5 would rebuild wrongly. tests/interop asks transformers."""

import json

import pytest

from harness.llama import Llama
from harness.program import findings
from harness.text import write_byte_tokenizer


@pytest.fixture
def diagnose(tonsor, tmp_path):
    def run(name, model_type="llama", model=None, config=None, **steps):
        folder = Llama(vocab_size=258, model_type=model_type).save(tmp_path / "in")
        tokenizer = json.loads((write_byte_tokenizer(folder) / "tokenizer.json").read_text())
        tokenizer["model"]["vocab"] |= {"12": 256}
        tokenizer["model"] |= {"merges": ["1 2"]} | (model or {})
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer | steps))
        config = {"tokenizer_class": name} | (config or {})
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        report = tonsor.json("doctor", folder, status=None)
        return str(findings(report, "warning") + findings(report, "error"))

    return run


@pytest.mark.parametrize(
    ("name", "changes", "says"),
    [
        ("LlamaTokenizerFast", {}, "loses them all"),
        (None, {"model_type": "gemma"}, "GemmaTokenizer"),
        ("Qwen2Tokenizer", {}, "other ids"),
        ("GPT2Tokenizer", {"config": {"add_prefix_space": True}}, "other ids"),
        ("GPT2Tokenizer", {"model": {"merges": [], "ignore_merges": True}}, 'for "12"'),
        ("T5Tokenizer", {}, "its BPE model for Unigram"),
        ("LlamaTokenizer", {"model": {"type": "Unigram"}}, "its Unigram model for BPE"),
        (None, {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁"}}, "space is lost"),
    ],
)
def test_diagnosed(diagnose, name, changes, says):
    assert says in diagnose(name, **changes)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("GPT2TokenizerFast", {}),
        ("PreTrainedTokenizerFast", {}),
        ("LlamaTokenizerFast", {"model_type": "deepseek_v32"}),
        ("LlamaTokenizerFast", {"config": {"auto_map": {"AutoTokenizer": ["mine.Mine", None]}}}),
    ],
)
def test_run_as_written(diagnose, name, changes):
    assert diagnose(name, **changes) == "[]"
