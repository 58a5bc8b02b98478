"""llama.cpp tokenises our GGUF files as their sources do, and so does what is read from them."""

import json
import re
import shutil
import unicodedata

import pytest
import sentencepiece
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

from harness.gguf import Gguf
from harness.llama import CONFIG, shapes
from harness.program import codes
from harness.tensors import write_sparse_safetensors
from judge import GPT2, SMOLLM2
from llama_cpp import keys_of
from test_token_ids import (
    BYTE_NAMES,
    CODE,
    LLAMA3_WORDS,
    SAMPLES,
    assert_same,
    from_hub,
    load,
    mixtures,
)

# llama.cpp takes no NUL here, omits NFC, has older tables of Unicode, and no long s in 's.
TEXTS = [
    unicodedata.normalize("NFC", text.translate(dict.fromkeys(map(ord, "\0ſ\U0010ffff\x1c"))))
    for text in (*SAMPLES, CODE, *mixtures(count=100))
    if len(text) != 3000
]
# It also takes every letter outside ASCII to be of both cases, and no mark to be a letter.
ASCII_CASE = [text.encode("ascii", "ignore").decode() for text in TEXTS]


def with_model(folder, rows, **config):
    """Gives the tokenizer in the folder the least model that llama.cpp loads."""
    sizes = {"hidden_size": 2, "intermediate_size": 1, "num_hidden_layers": 1, "vocab_size": rows}
    config = CONFIG | sizes | {"num_attention_heads": 1, "num_key_value_heads": 1} | config
    config |= {"tie_word_embeddings": True}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    layout = {name: ("f32", shape) for name, shape in shapes(config).items()}
    write_sparse_safetensors(folder / "model.safetensors", layout)
    return folder


def saved(tokenizer, folder, **config):
    with_model(folder, tokenizer.get_vocab_size() + 5, **config)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def ids_of(tokenizer, texts):
    return [each.ids for each in tokenizer.encode_batch_fast(texts)]


def warnings_in(report):
    """Apart from that of with_model's weights, which are zeros."""
    return [code for code in codes(report, "warning") if code != "all-zero"]


@pytest.fixture
def check_both_ways(tonsor, llama_cpp, tmp_path):
    def check(source, texts, wanted, *flags):
        path = tmp_path / "out.gguf"
        report = tonsor.json("convert", source, path, *flags)
        assert not warnings_in(report)
        ids, spelt = llama_cpp.tokens(path, texts)
        assert_same(texts, ids, wanted)
        assert not warnings_in(tonsor.json("convert", path, tmp_path / "back"))
        assert_same(texts, ids_of(load(tmp_path / "back"), texts), wanted)
        return path, spelt

    return check


def split(pattern):
    return pre.Split(Regex(pattern), "isolated")


BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2_BYTES = pre.ByteLevel(add_prefix_space=False)
QWEN2_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
QWEN35_WORDS = QWEN2_WORDS.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(
    r"\s\p{L}", r"\s\p{L}\p{M}"
)
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def by_case(suffix, digits):
    lead = r"[^\r\n\p{L}\p{N}]?"
    words = f"{lead}{UPPER}*{LOWER}+{suffix}|{lead}{UPPER}+{LOWER}*{suffix}"
    return split(
        words + r"|\p{N}" + digits + r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# tiktoken's own spelling of the rule that Llama 3 has, and a rule that llama.cpp lacks.
CL100K_WORDS = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}\p{N}?\p{N}?"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
DEEPSEEK_3 = (
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
DEEPSEEK_CODER = (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[一-龥ࠀ-一가-퟿]+")
DEEPSEEK_LLM = (r"[\r\n]", r"\s?[\p{Lu}\p{Ll}\p{Lt}]+", r"\s?[!-/:-~！-／：-～‘-‟　-。]+", r"\s+$")
DEEPSEEK_LLM += DEEPSEEK_CODER[-1:]
DIGITS = pre.Digits(individual_digits=True)

RULES = {
    "llama-bpe": [split(CL100K_WORDS), BYTES],
    "dbrx": [split(LLAMA3_WORDS), BYTES],
    "qwen2": [split(QWEN2_WORDS), BYTES],
    "stablelm2": [split(QWEN2_WORDS), BYTES],
    "qwen35": [split(QWEN35_WORDS), BYTES],
    "gpt-2": [GPT2_BYTES],
    "olmo": [GPT2_BYTES],
    "smollm": [DIGITS, GPT2_BYTES],
    "command-r": [DIGITS, GPT2_BYTES],
    "tekken": [by_case("", ""), BYTES],
    "gpt-4o": [by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "{1,3}"), BYTES],
    "deepseek-coder": [*map(split, DEEPSEEK_CODER), DIGITS, BYTES],
    "deepseek-llm": [*map(split, DEEPSEEK_LLM), DIGITS, BYTES],
    "deepseek-v3": [*map(split, DEEPSEEK_3), BYTES],
}


def byte_level(steps, whole_words=False, digits=True):
    """Its merges are learnt across any cuts, so that a wrong cut shows in the ids."""
    tokenizer = Tokenizer(models.BPE(ignore_merges=whole_words))
    tokenizer.pre_tokenizer, tokenizer.decoder = BYTES, decoders.ByteLevel()
    options = {"initial_alphabet": pre.ByteLevel.alphabet(), "max_token_length": 8}
    trainer = trainers.BpeTrainer(vocab_size=1500, show_progress=False, **options)
    texts = [text[:400] if digits else re.sub(r"\d", "", text[:400]) for text in TEXTS]
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = pre.Sequence(steps)
    return tokenizer


@pytest.mark.parametrize("name", RULES)
def test_each_pre_tokenizer(check_both_ways, tmp_path, name):
    tokenizer = byte_level(
        RULES[name], name in ("llama-bpe", "tekken"), digits=name != "deepseek-llm"
    )
    if name in ("qwen2", "qwen35", "olmo", "command-r"):
        tokenizer.normalizer = norm.NFC()
    tokenizer.add_special_tokens(["<|start|x>"])
    tokenizer.add_tokens(["<think>", "     "])
    texts = [*(ASCII_CASE if name in ("tekken", "gpt-4o") else TEXTS), "a<think> b<|start|x>c"]
    if name in ("deepseek-coder", "deepseek-llm"):
        # Their range of scripts has spaces, which llama.cpp leaves out
        texts = [text.translate(dict.fromkeys([0x2003, 0x2028, 0x3000])) for text in texts]
    path, _ = check_both_ways(saved(tokenizer, tmp_path / "in"), texts, ids_of(tokenizer, texts))
    assert keys_of(path)["tokenizer.ggml.pre"] == name
    assert load(tmp_path / "back").get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize(
    ("normalizer", "steps"),
    [
        (None, [split(LLAMA3_WORDS.replace("{1,3}", "{1,4}")), BYTES]),
        (None, [pre.ByteLevel(add_prefix_space=True)]),
        (norm.Lowercase(), [GPT2_BYTES]),
        (norm.NFKC(), [GPT2_BYTES]),
    ],
)
def test_a_rule_that_llama_cpp_lacks_is_refused(tonsor, tmp_path, normalizer, steps):
    tokenizer = byte_level(steps)
    if normalizer:
        tokenizer.normalizer = normalizer
    source = saved(tokenizer, tmp_path / "in")
    tonsor.refuses("convert", source, tmp_path / "out.gguf", code="unsupported-tokenizer")


def test_numbers_that_deepseek_llm_would_merge(tonsor, tmp_path):
    source = saved(byte_level(RULES["deepseek-llm"]), tmp_path / "in")
    assert warnings_in(tonsor.json("convert", source, tmp_path / "out.gguf")) == [
        "tokenizer-differs"
    ]


def test_a_token_of_512_spaces_as_pythia_has(check_both_ways, tmp_path):
    runs = ["Ġ" * 2**power for power in range(10)]
    pieces = [*sorted(pre.ByteLevel.alphabet()), *runs[1:]]
    vocab = {piece: place for place, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [(run, run) for run in runs[:-1]]))
    tokenizer.pre_tokenizer, texts = GPT2_BYTES, ["a" + " " * 700]
    check_both_ways(saved(tokenizer, tmp_path / "in"), texts, ids_of(tokenizer, texts))


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_from_the_hub(check_both_ways, request, tmp_path, name):
    if name == SMOLLM2:
        request.getfixturevalue("smollm2")
    tokenizer = load(from_hub(name))
    texts = [text for text in TEXTS if tokenizer.decode(tokenizer.encode(text).ids) == text]
    assert len(texts) > 100  # SmolLM2 lacks some bytes
    _, spelt = check_both_ways(saved(tokenizer, tmp_path / "in"), texts, ids_of(tokenizer, texts))
    assert_same(texts, spelt, [text.encode() for text in texts])


def test_llama_2(check_both_ways, shared, tmp_path):
    file = shared / "tokenizers/llama2.model"
    wanted = sentencepiece.SentencePieceProcessor(str(file)).encode(TEXTS, add_bos=True)
    shutil.copy(file, with_model(tmp_path / "in", 32000) / "tokenizer.model")
    check_both_ways(tmp_path / "in", TEXTS, wanted)


def test_llama_3_with_its_chat_format(tonsor, check_both_ways, llama_cpp, shared, tmp_path):
    """test_tokenizers.py holds the tokenizer.json to tiktoken."""
    file = shared / "tokenizers/llama3.model"
    source, flags = with_model(tmp_path / "in", 128256), ["--tokenizer", file, "--instruct"]
    tonsor("convert", source, tmp_path / "hf", *flags)
    texts = [*TEXTS, "<|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|>"]
    path, _ = check_both_ways(source, texts, ids_of(load(tmp_path / "hf"), texts), *flags)
    assert llama_cpp.stops(path) == {128001, 128009}
    there, back = (
        json.loads((tmp_path / n / "tokenizer_config.json").read_text()) for n in ("hf", "back")
    )
    assert back == there


def like_sentencepiece(normalizer, specials):
    """As transformers converts one: every cut of a token is a merge, in the order of the tokens."""
    learner = Tokenizer(models.BPE())
    learner.normalizer = normalizer
    options = {"vocab_size": 900, "limit_alphabet": 150, "max_token_length": 6}
    texts = [line for text in TEXTS for line in text[:400].split("\n")]
    learner.train_from_iterator(texts, trainers.BpeTrainer(show_progress=False, **options))
    pieces = sorted(learner.get_vocab(), key=learner.token_to_id)
    vocab = {piece: place for place, piece in enumerate([*specials, *BYTE_NAMES, *pieces])}
    merges = [
        (p[:i], p[i:]) for p in pieces for i in range(1, len(p)) if {p[:i], p[i:]} <= vocab.keys()
    ]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizer
    tokenizer.add_special_tokens(specials)
    return tokenizer


def test_like_gemma(check_both_ways, llama_cpp, tmp_path):
    """No space before a text, and white space among the added tokens."""
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<done>"]
    tokenizer = like_sentencepiece(norm.Replace(" ", "▁"), specials)
    tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
    tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=[("<bos>", 2)]
    )
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n\n", "▁▁", "<td>")])
    texts = [text for text in (*TEXTS, "a<td> b\n\n\nc") if "▁" not in text]
    source = saved(tokenizer, tmp_path / "in", eos_token_id=[1, 4])
    path, spelt = check_both_ways(source, texts, ids_of(tokenizer, texts))
    assert_same(texts, spelt, [text.encode() for text in texts])
    assert llama_cpp.stops(path) == {1, 4}


def test_like_phi_3(check_both_ways, tmp_path):
    """Most special tokens swallow the white space after them."""
    normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    tokenizer = like_sentencepiece(normalizer, ["<unk>", "<s>", "</s>", "<|endoftext|>"])
    tokenizer.add_special_tokens([AddedToken(text, rstrip=True) for text in ("</s>", "<|user|>")])
    texts = [*TEXTS, "<s> a<|user|>\n  b </s> c<|endoftext|> d"]
    check_both_ways(saved(tokenizer, tmp_path / "in"), texts, ids_of(tokenizer, texts))


def test_merges_that_scores_cannot_express_draw_a_warning(tonsor, tmp_path):
    pieces = ["<unk>", *BYTE_NAMES, "a", "b", "c", "ab", "bc", "abc"]
    vocab = {piece: place for place, piece in enumerate(pieces)}
    merges = [("a", "b"), ("b", "c"), ("a", "bc")]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = norm.Replace(" ", "▁")
    report = tonsor.json("convert", saved(tokenizer, tmp_path / "in"), tmp_path / "out.gguf")
    assert warnings_in(report) == ["tokenizer-differs"]


# Every name that Tonsor reads and does not write, and none at all.
OTHER_NAMES = """llama3 llama-v3 falcon3 falcon-h1 pixtral midm-2.0 lfm2 smaug-bpe glm4 chatglm-bpe
    deepseek-r1-qwen kormo f2llmv2 hunyuan megrez grok-2 solar-open phi-2 jais gigachat a.x-4.0
    mellum trillion granite-docling exaone4 mpt starcoder refact command-r codeshell exaone
    minerva-7b llama4 kanana2 minimax-m2 hunyuan-dense joyai-llm falcon default"""


def test_other_names_of_pre_tokenizers(tonsor, llama_cpp, tmp_path):
    """Without the last merges, it shows whether words are taken whole; without add_bos_token and
    bos_token_id, which token is put first."""
    tonsor("convert", saved(byte_level([GPT2_BYTES]), tmp_path / "in"), tmp_path / "ours.gguf")
    file = Gguf.read(tmp_path / "ours.gguf")
    file.keys["tokenizer.ggml.merges"] = file.value("tokenizer.ggml.merges")[:-400]
    for name in [*OTHER_NAMES.split(), None]:
        keys = file.keys | {"tokenizer.ggml.pre": name, "tokenizer.ggml.add_bos_token": None}
        keys |= {"tokenizer.ggml.bos_token_id": None}
        path = Gguf({k: v for k, v in keys.items() if v}, file.tensors).save(tmp_path / "in.gguf")
        tonsor("convert", path, back := tmp_path / f"back-{name}", "--no-sync")
        texts = ASCII_CASE if name in ("llama4", "kanana2", "minimax-m2") else TEXTS
        texts = texts if name in ("falcon", "default") else [text[:200] for text in texts[::3]]
        found = ids_of(load(back), texts)
        assert_same([(name, text) for text in texts], found, llama_cpp.tokens(path, texts)[0])
