"""Models of no known family need only names and shapes to change format, shards and dtype."""

import pytest
import torch
import transformers

import judge

FAMILIES = {
    "AutoModelForMaskedLM": transformers.BertConfig(
        vocab_size=100,
        hidden_size=48,
        intermediate_size=56,
        num_hidden_layers=2,
        num_attention_heads=6,
    ),
    "AutoModelForSeq2SeqLM": transformers.T5Config(
        vocab_size=100,
        d_model=48,
        d_kv=12,
        d_ff=56,
        num_layers=2,
        num_decoder_layers=3,
        num_heads=6,
    ),
    "AutoModelForSpeechSeq2Seq": transformers.WhisperConfig(
        vocab_size=100,
        d_model=48,
        num_mel_bins=20,
        max_source_positions=30,
        encoder_layers=2,
        decoder_layers=3,
        encoder_ffn_dim=56,
        decoder_ffn_dim=40,
        pad_token_id=0,
        bos_token_id=1,
        eos_token_id=2,
        decoder_start_token_id=1,
        begin_suppress_tokens=None,
    ),
}
SIDE_FILES = {
    "vocab.txt": b"[PAD]\r\n[UNK]\r\n",
    "spiece.model": bytes(range(256)),
    "preprocessor_config.json": b'{"feature_size":20}',
    "tokenizer_config.json": b'{"model_max_length": 1000000000000000019884624838656}',
    "modules.json": b'[{"path": "1_Pooling"}]',
    "1_Pooling/config.json": b"{}",
}


@pytest.fixture(params=FAMILIES, ids=["bert", "t5", "whisper"])
def kind(request):
    return request.param


@pytest.fixture
def model(kind):
    return judge.randomized(getattr(transformers, kind).from_config(FAMILIES[kind]))


def test_to_bin_shards_and_back(tonsor, tmp_path, assert_logits, kind, model):
    source, shards, back = (tmp_path / name for name in ("source", "shards", "back"))
    model.save_pretrained(source)
    for name, content in SIDE_FILES.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(content)

    tonsor("convert", source, shards, "--to", "hf-bin", "--max-shard-size", "100KB")
    tonsor("convert", shards, back)
    tonsor("diff", source, shards)
    assert len(list(shards.glob("pytorch_model-*.bin"))) > 1
    judge.assert_same_bits(judge.weights(back), judge.weights(source))
    for folder in (shards, back):
        assert_logits(folder, judge.logits_of(model), kind)
        for name in (*SIDE_FILES, "config.json"):
            assert (folder / name).read_bytes() == (source / name).read_bytes()


def test_a_bin_with_tied_weights_to_safetensors(tonsor, tmp_path, assert_logits, kind, model):
    source = tmp_path / "source"
    model.config.save_pretrained(source)
    torch.save(model.state_dict(), source / "pytorch_model.bin")
    tonsor("convert", source, tmp_path / "out")
    tonsor("diff", source, tmp_path / "out")
    model.save_pretrained(tmp_path / "theirs")
    assert set(judge.weights(tmp_path / "out")) == set(judge.weights(tmp_path / "theirs"))
    assert_logits(tmp_path / "out", judge.logits_of(model), kind)


def test_cast(tonsor, tmp_path, kind, model):
    source, out = tmp_path / "source", tmp_path / "out"
    model.save_pretrained(source)
    tonsor("convert", source, out, "--dtype", "bf16")
    judge.assert_same_bits(judge.load(out, kind).state_dict(), model.bfloat16().state_dict())
    tonsor("diff", source, out, status=1)
    tonsor("diff", source, out, "--rtol", 2**-8)
