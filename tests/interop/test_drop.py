"""Dropped models compute what the original does with the same parts skipped, in every family."""

import json

import pytest
import safetensors.torch
import torch
import transformers

import judge
from judge import FAMILIES, WINDOW, skipping

LAYERS = 5


def saved(folder, family, **settings):
    model = judge.random_model(family, num_hidden_layers=LAYERS, **settings)
    model.save_pretrained(folder)
    return model


def greedy(model, use_cache):
    tokens = torch.tensor([[1, 17, 42, 5, 88, 23], [0, 0, 1, 61, 9, 30]])
    mask = torch.tensor([[1] * 6, [0, 0, 1, 1, 1, 1]])
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True, "use_cache": use_cache}
    return torch.stack(model.generate(tokens, attention_mask=mask, **options).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_blocks(tonsor, assert_logits, tmp_path, family):
    model = saved(tmp_path / "in", family, **FAMILIES[family])
    tonsor("drop", tmp_path / "in", tmp_path / "out", "--blocks", "0,2")
    assert_logits(tmp_path / "out", judge.logits_of(skipping(model, blocks=[0, 2])))


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "qwen2", "smollm3"])
def test_layer_types_that_the_config_leaves_to_be_derived(tonsor, assert_logits, tmp_path, family):
    model = saved(tmp_path / "in", family, **FAMILIES[family])
    config = json.loads((tmp_path / "in/config.json").read_text())
    del config["layer_types"]
    config.pop("no_rope_layers", None)
    (tmp_path / "in/config.json").write_text(json.dumps(config))
    tonsor("drop", tmp_path / "in", tmp_path / "out", "--blocks", "1")
    assert_logits(tmp_path / "out", judge.logits_of(skipping(model, blocks=[1])))


@pytest.mark.parametrize("family", FAMILIES)
def test_sublayers(tonsor, assert_logits, tmp_path, family):
    source, zeroed, compact = tmp_path / "in", tmp_path / "zeroed", tmp_path / "compact"
    model = skipping(saved(source, family, **FAMILIES[family]), attn=[0, 2], mlp=[1, 2])
    wanted = judge.logits_of(model)
    tonsor("drop", source, zeroed, "--attn", "0,2", "--mlp", "1-2")
    assert_logits(zeroed, wanted)

    report = tonsor.json("drop", source, compact, "--attn", "0,2", "--mlp", "1-2", "--compact")
    small = judge.load(compact)
    assert type(small).__name__ == "DroppedForCausalLM"
    assert small.num_parameters() == report["parameters"] < model.num_parameters()
    assert_logits(compact, wanted)
    torch.testing.assert_close(greedy(small, True), greedy(model, False), atol=2e-4, rtol=1e-4)

    tonsor("diff", zeroed, compact)
    tonsor("drop", compact, tmp_path / "stock")
    assert_logits(tmp_path / "stock", wanted)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_stacked_experts(tonsor, tmp_path, family):
    model = judge.random_model(family, num_hidden_layers=LAYERS, **FAMILIES[family])
    model.save_pretrained(tmp_path / "in", save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in judge.weights(tmp_path / "in"))
    tonsor("drop", tmp_path / "in", tmp_path / "fewer", "--blocks", "0")
    tonsor("drop", tmp_path / "fewer", tmp_path / "out", "--mlp", "0")
    wanted = judge.logits_of(skipping(model, blocks=[0], mlp=[1]))
    torch.testing.assert_close(judge.logits(tmp_path / "out"), wanted)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("xglm", {"ffn_dim": 56}),
        ("olmo", {}),
        ("exaone4", WINDOW | {"sliding_window_pattern": 2}),
    ],
)
def test_a_family_without_a_table(tonsor, tmp_path, family, settings):
    model = saved(tmp_path / "in", family, **settings)
    assert tonsor.json("inspect", tmp_path / "in")["family"] is None
    tonsor("drop", tmp_path / "in", tmp_path / "out", "--blocks", "0,3")
    wanted = judge.logits_of(skipping(model, blocks=[0, 3]))
    torch.testing.assert_close(judge.logits(tmp_path / "out"), wanted)


def test_gemma_inside_a_model_that_sees(tonsor, tmp_path):
    """As published, its config lists neither the layers' types nor their period."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    text = sizes | WINDOW | {"num_hidden_layers": 7, "num_key_value_heads": 1, "vocab_size": 100}
    vision = sizes | {"num_hidden_layers": 2, "image_size": 16, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "in")
    config = json.loads((tmp_path / "in/config.json").read_text())
    del config["text_config"]["layer_types"], config["text_config"]["_sliding_window_pattern"]
    (tmp_path / "in/config.json").write_text(json.dumps(config))
    tonsor("drop", tmp_path / "in", tmp_path / "out", "--blocks", "1")
    skipping(model.model.language_model, blocks=[1])
    torch.testing.assert_close(judge.logits(tmp_path / "out"), judge.logits_of(model))


def test_an_encoder_and_a_decoder_are_refused(tonsor, tmp_path):
    config = transformers.T5Config(d_model=16, d_kv=4, d_ff=24, num_layers=3, vocab_size=100)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "in")
    tonsor.refuses("drop", tmp_path / "in", tmp_path / "out", "--blocks", "1", code="unsure")


@pytest.mark.parametrize("layout", ["meta", "composer", "mistral"])
def test_from_and_to_other_layouts(tonsor, assert_logits, tmp_path, layout):
    model = saved(tmp_path / "in", "llama")
    steps = [tmp_path / name for name in ("in", "a", "b", "out")]
    tonsor("drop", steps[0], steps[1], "--attn", "4", "--to", layout)
    tonsor("drop", steps[1], steps[2], "--blocks", "1", "--to", layout)
    tonsor("drop", steps[2], steps[3], "--mlp", "0")
    assert_logits(steps[3], judge.logits_of(skipping(model, blocks=[1], attn=[4], mlp=[0])))


def test_pythia_under_composers_names(tonsor, assert_logits, tmp_path):
    model = saved(tmp_path / "in", "gpt_neox", **FAMILIES["gpt_neox"])
    tonsor("convert", tmp_path / "in", tmp_path / "c.pt", "--to", "composer")
    state = judge.load_torch(tmp_path / "c.pt")
    assert "model.transformer.blocks.4.attn.query_key_value.bias" in state
    torch.save(state, tmp_path / "bare.pt")
    tonsor("drop", tmp_path / "bare.pt", tmp_path / "out", "--blocks", 3, "--like", tmp_path / "in")
    assert_logits(tmp_path / "out", judge.logits_of(skipping(model, blocks=[3])))


def test_the_specimen_run_gives_the_masked_logits(tonsor, specimens, tmp_path):
    tonsor("shear", specimens / "shearing-run", tmp_path / "out", "--masks")
    wanted = safetensors.torch.load_file(specimens / "shearing-expected/masked-logits.safetensors")
    with torch.no_grad():
        found = judge.load(tmp_path / "out")(wanted["input_ids"][None]).logits[0]
    torch.testing.assert_close(found, wanted["logits"], atol=1e-4, rtol=0)


def test_the_specimen_run_gives_upstreams_export(tonsor, specimens, tmp_path):
    flags = ["--masks", "--upstream-export", "--to", "composer"]
    tonsor("shear", specimens / "shearing-run", tmp_path / "pruned.pt", *flags)
    wanted = judge.load_torch(specimens / "shearing-expected/pruned-latest-rank0.pt")
    judge.assert_same_bits(judge.load_torch(tmp_path / "pruned.pt"), wanted)


def test_masks_that_leave_half_blocks(tonsor, assert_logits, tmp_path):
    model = saved(tmp_path / "in", "llama")
    tonsor("convert", tmp_path / "in", tmp_path / "c.pt", "--to", "composer")
    generator = torch.Generator().manual_seed(1)
    logits = {
        "head": torch.randn(LAYERS, 6, generator=generator),
        "intermediate": torch.randn(LAYERS, 56, generator=generator),
        "head_layer": torch.tensor([-2.0, -1.0, 0.5, 1.0, 2.0]),
        "mlp": torch.tensor([-3.0, 1.5, -1.0, 0.2, 9.0]),
    }
    masks = {f"model.l0_module.masks.{name}.z_loga": value for name, value in logits.items()}
    torch.save({"state": {"model": judge.load_torch(tmp_path / "c.pt") | masks}}, tmp_path / "r.pt")
    flags = ["--masks", "--layers", 3, "--heads", 4, "--ffn", 40, "--like", tmp_path / "in"]
    tonsor("shear", tmp_path / "r.pt", tmp_path / "out", *flags)

    def mask(name, kept):
        soft = torch.sigmoid(1.2 * logits[name].clamp(-4.60517, 4.60517))
        return soft * (soft >= soft.topk(kept).values[..., -1:])

    for index, block in enumerate(model.model.layers):
        heads = mask("head", 4)[index].repeat_interleave(8) * mask("head_layer", 3)[index]
        channels = mask("intermediate", 40)[index] * mask("mlp", 3)[index]
        block.self_attn.o_proj.register_forward_pre_hook(lambda _, x, by=heads: x[0] * by)
        block.mlp.down_proj.register_forward_pre_hook(lambda _, x, by=channels: x[0] * by)
    assert_logits(tmp_path / "out", judge.logits_of(model))
    assert json.loads((tmp_path / "out/config.json").read_text())["num_hidden_layers"] == 4
