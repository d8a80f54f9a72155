"""Merged exports, compared with the adapter in plain Transformers and PEFT."""

import errno
import json
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, plain_model, weights
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, BitsAndBytesConfig

import luthier
from luthier.errors import RunError

TOKENS = torch.arange(5, 320, 9)[None]
TIED = {"tie_word_embeddings": True}
CASES = {
    "lora": ("llama", {}, {}),
    "dora": ("qwen2", {}, {"lora.dora": True, "lora.bias": "all"}),
    "added tokens": ("llama", {}, {"model.add_tokens": ["<new>"]}),
    "added tokens, tied": ("llama", TIED, {"model.add_tokens": ["<new>"]}),
    "saved modules, tied": ("llama", TIED, {"lora.modules_to_save": ["lm_head", "input_layernorm"]}),
    "adapted tables, tied": ("llama", TIED, {"lora.target_modules": ["lm_head", "embed_tokens"]}),
    "gpt2": ("gpt2", {}, {}),
    "gpt2 dora": ("gpt2", {}, {"lora.dora": True}),
    "experts": ("mixtral", {}, {}),
    "two stages": ("llama", {}, {"stages": [{}, {"lora": {"rank": 4, "target_modules": ["q_proj", "lm_head"]}}]}),
}
ROWS = [{"prompt": f"what is <new> {n}", "answer": "red <new> sea"} for n in range(8)]


def logits(network):
    tokens = torch.cat([TOKENS, torch.tensor([[network.config.vocab_size - 1]]), TOKENS], dim=1)
    with torch.no_grad():
        return network.eval()(input_ids=tokens).logits


@pytest.mark.parametrize("case", CASES)
def test_a_merged_model_gives_the_adapters_logits(train, tiny, case):
    architecture, changes, settings = CASES[case]
    run = train(ROWS, model=tiny(architecture, **changes), steps=2, lr=1e-2, set=settings)
    report = luthier.export(run.path, "merged", "merged")
    adapter = AutoPeftModelForCausalLM.from_pretrained(run.output)
    torch.testing.assert_close(logits(plain_model("merged")), logits(adapter), rtol=0, atol=2e-4)
    assert report["logit_difference"] < 2e-4
    ours, trained = AutoTokenizer.from_pretrained("merged"), AutoTokenizer.from_pretrained(run.output)
    assert (ours.get_vocab(), ours.chat_template) == (trained.get_vocab(), trained.chat_template)
    assert 3 in torch.tensor(plain_model("merged").generation_config.eos_token_id)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_qlora_is_merged_into_the_weights_that_it_was_trained_on(train, tiny, architecture):
    run = train(model=tiny(architecture), method="qlora", steps=2, lr=1e-2)
    luthier.export(run.path, "merged", "merged")
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    adapter = plain_model(tiny(architecture), run.output, quantization_config=config, device_map="cpu")
    for module in adapter.modules():
        module.support_avx512bf16_for_cpu = False  # That path rounds to bf16.
    torch.testing.assert_close(logits(plain_model("merged")), logits(adapter), rtol=0, atol=2e-3)
    assert "quantization_config" not in json.loads(Path("merged/config.json").read_text())


def test_the_command_writes_16_bits_and_overwrites_nothing(train, cli):
    run = train(method="full", steps=1)
    status, out, _ = cli("export", run.path, "--to", "merged", "--out", "half", "--dtype", "bf16", "--json")
    assert (status, json.loads(out)["dtype"]) == (0, "bf16")
    rounded = {name: values.bfloat16() for name, values in weights(run.output).items()}
    Path("mine.gguf").write_text("mine")
    for form, taken in (("merged", "half"), ("gguf", "half"), ("gguf", "mine.gguf"), ("merged", "mine.gguf")):
        status, _, error = cli("export", run.path, "--to", form, "--out", taken)
        assert (status, "exists already" in error) == (2, True)
    torch.testing.assert_close(weights("half"), rounded, rtol=0, atol=0)
    assert Path("mine.gguf").read_text() == "mine"


def test_a_failed_export_leaves_nothing(train, monkeypatch):
    def disk_full(folder, *_):
        (folder / "model.safetensors").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    run, before = train(steps=2, lr=1e-2), set(Path().iterdir())
    monkeypatch.setattr("luthier.weights.merging._with_lora", lambda layer, key, values: values)
    with pytest.raises(RunError, match="logits differ"):
        luthier.export(run.path, "merged", "merged")
    monkeypatch.setattr("luthier.weights.merging.write_tensors", disk_full)
    with pytest.raises(RunError, match="No space left"):
        luthier.export(run.path, "merged", "merged")
    assert set(Path().iterdir()) == before


def test_a_recipe_exports_after_training_and_refuses_a_taken_name_before(train):
    exports = [{"to": "merged", "out": "{run}/merged"}, {"to": "adapter", "out": "adapter"}]
    run = train(steps=1, set={"export": exports})
    assert_same_weights("adapter", run.output)
    luthier.export(run.path, "merged", "by-hand")
    assert_same_weights(run.path / "merged", "by-hand")
    with pytest.raises(luthier.InputError, match="exists already"):
        train(out="second", set={"export": exports})
    assert not Path("second").exists()
