"""eval --task against lm-evaluation-harness. bench/tasks.py does the same for real models."""

import json

import pytest
import tokenizers
import transformers

import judge
import lm_harness
import newer_families
from harness.tasks import MAKERS, items_of, read_lines, write_lines

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


@pytest.fixture(scope="module")
def tokenizer():
    """It adds a BOS, and has tokens that reach across the spaces before the choices."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<s>"], initial_alphabet=bpe.pre_tokenizer.alphabet()
    )
    bpe.train_from_iterator([json.dumps(items_of(name, 9)) for name in MAKERS], trainer)
    bpe.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="<s>"
    )


def saved(folder, tokenizer, family="llama", **settings):
    usual = {"num_hidden_layers": 2, "vocab_size": 300, "max_position_embeddings": 1024}
    judge.random_model(family, **usual | judge.FAMILIES[family] | settings).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder, lm_harness.open_model(folder)


@pytest.fixture(scope="module")
def llama(tokenizer, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("llama"), tokenizer)


@pytest.fixture
def agrees(tonsor, tmp_path):
    def check(model, name, items, examples=None, **options):
        words = [f"--{option}={value}" for option, value in options.items()]
        words += ["--task", f"{name}={write_lines(tmp_path / 'items.jsonl', items)}"]
        if examples:
            words += ["--shots-from", f"{name}={write_lines(tmp_path / 'shots.jsonl', examples)}"]
        report = tonsor.json("eval", model[0], *words, "--save-items", tmp_path / "saved.jsonl")
        wanted, totals = lm_harness.score(model[1], name, items, examples=examples, **options)
        for ours, theirs in zip(read_lines(tmp_path / "saved.jsonl"), wanted, strict=True):
            assert ours["loglikelihoods"] == pytest.approx(theirs["loglikelihoods"], abs=2e-3)
            assert ours["correct"] == theirs["acc"]
            assert ours.get("correct_norm") == theirs.get("acc_norm")
        return report, totals

    return check


@pytest.mark.parametrize("name", MAKERS)
def test_without_examples(agrees, llama, name):
    report, totals = agrees(llama, name, items_of(name, 12))
    if name != "mmlu":  # whose totals are by subject there
        found = report["tasks"][name]
        theirs = {"acc": "acc", "acc_norm": "acc_norm", "perplexity": "perplexity"}
        theirs |= {"stderr": "acc_stderr", "stderr_norm": "acc_norm_stderr"}
        for field, metric in theirs.items():
            assert found.get(field) == pytest.approx(totals.get(f"{metric},none"), rel=1e-3)


@pytest.mark.parametrize("name", MAKERS)
def test_with_examples(agrees, llama, name):
    """LAMBADA's come from among its items. Of 60, the harness draws none for itself."""
    examples = None if name == "lambada_openai" else items_of(name, 40, seed=1)
    agrees(llama, name, items_of(name, 60), examples, shots=2, limit=3)


def test_with_examples_from_among_the_items(agrees, llama):
    agrees(llama, "piqa", items_of("piqa", 9), shots=3)


@pytest.mark.parametrize(
    ("population", "shots", "seed"), [(21, 1, 7), (22, 5, 2**40 + 3), (85, 6, 1), (86, 6, 1)]
)
def test_each_of_pythons_ways_to_sample(agrees, llama, population, shots, seed):
    examples = items_of("openbookqa", population, seed=1)
    agrees(llama, "openbookqa", items_of("openbookqa", 3), examples, shots=shots, seed=seed)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"max_position_embeddings": 80}),
        ("gpt_neox", {}),
        ("mistral", {}),
        ("mixtral", {}),
        ("phi3", {"original_max_position_embeddings": 90, "rope_scaling": LONGROPE}),
    ],
)
def test_other_kinds_of_model(agrees, tokenizer, tmp_path, family, settings):
    model = saved(tmp_path / "model", tokenizer, family, **settings)
    report, _ = agrees(model, "hellaswag", items_of("hellaswag", 8), shots=1)
    assert ("lose their start" in str(report.get("findings"))) == (family == "gpt2")


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_text", "gemma4_text"])
def test_newer_kinds_of_attention(agrees, tokenizer, tmp_path, name):
    sizes = {"vocab_size": 300, "vocab_size_per_layer_input": 300, "max_position_embeddings": 1024}
    newer_families.random_model(name, **sizes).save_pretrained(folder := tmp_path / "model")
    tokenizer.save_pretrained(folder)
    agrees((folder, lm_harness.open_model(folder)), "arc_easy", items_of("arc_easy", 3), shots=0)
