"""Each family's row in docs/models.md, found out on a tiny random model. A failure prints the row that is true."""

import json
from pathlib import Path

import pytest
import torch
from exports.test_gguf import FAMILIES as CHECKED_IN_LLAMA_CPP
from exports.test_gguf import GEMMA3, gemma_tokenizer
from helpers import ROOT, losses, notices, plain_model, weights
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from steps import assert_matches, awkward_examples, load
from tiny import class_of_checkpoint, make_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import luthier
from luthier import InputError

FAMILIES = {
    "llama": "Llama 3, SmolLM2",
    "qwen2": "Qwen 2.5",
    "qwen3": "Qwen 3",
    "qwen3_5": "Qwen 3.5",
    "qwen2_moe": "Qwen 1.5 and 2, with experts",
    "qwen3_moe": "Qwen 3, with experts",
    "qwen3_5_moe_text": "Qwen 3.5, with experts",
    "qwen3_vl": "Qwen 3 VL",
    "gemma2": "Gemma 2",
    "gemma3_text": "Gemma 3, text only",
    "gemma3": "Gemma 3",
    "gemma4": "Gemma 4",
    "mistral": "Mistral",
    "ministral": "Ministral",
    "mistral3": "Ministral 3",
    "mistral4": "Mistral 4",
    "phi3": "Phi 3 and 4",
    "smollm3": "SmolLM3",
    "granite": "Granite 3",
    "granitemoehybrid": "Granite 4, hybrid",
    "olmo2": "OLMo 2",
    "olmo3": "OLMo 3",
    "gpt_oss": "gpt-oss",
}
TOKENS = torch.arange(5, 300, 9)[None]


def logits(network):
    with torch.no_grad():
        return network.eval()(input_ids=TOKENS).logits


def as_its_makers_load_it(folder):
    kind = class_of_checkpoint(AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def shapes(folder):
    return {name: values.shape for name, values in weights(folder).items()}


def writes_gguf(run, architecture):
    try:
        luthier.export(run, "gguf", "model.gguf")
    except InputError as error:
        assert "convert_hf_to_gguf" in str(error)
        return False
    assert architecture in {each[0] for each in CHECKED_IN_LLAMA_CPP.values()}
    return True


@pytest.mark.parametrize("architecture", FAMILIES)
def test_the_manual_s_row_is_true(train, tmp_path, architecture):
    base = make_model(tmp_path / "base", architecture, **(GEMMA3 if "gemma3" in architecture else {}))
    model, reference, _ = load(base, **{"runtime.activation_checkpointing": True})
    assert_matches(model, reference, awkward_examples())

    run = train(model=base, steps=2, lr=1e-2)
    tuned = logits(PeftModel.from_pretrained(as_its_makers_load_it(base), run.output))
    assert (tuned - logits(as_its_makers_load_it(base))).abs().max() > 0.05
    luthier.export(run, "merged", "merged")
    assert shapes("merged") == shapes(base)
    torch.testing.assert_close(logits(as_its_makers_load_it("merged")), tuned, rtol=0, atol=1e-3)

    quantized = train(model=base, steps=2, lr=1e-2, method="qlora")
    assert losses(quantized) == pytest.approx(losses(run), rel=0.1)
    assert losses(quantized) != losses(run)

    warnings = " ".join(quantized.events("plan")[0]["warnings"])
    cells = [
        FAMILIES[architecture],
        f"`{architecture}`",
        "fast" if model.paths.tree else "padded",
        "not the experts" if "get no adapter" in warnings else "yes",
        "not the experts" if "cannot quantize" in warnings else "yes",
        "yes",
        "yes" if writes_gguf(run, architecture) else "no",
    ]
    assert model.paths.fused and model.paths.head
    assert f"| {' | '.join(cells)} |" in (ROOT / "docs/models.md").read_text().splitlines()


def test_the_experts_are_adapted_by_the_setting_that_the_plan_gives(train, tiny):
    (notice,) = train(model=tiny("qwen3_moe"), steps=1).events("plan")[0]["warnings"]
    run = train(model=tiny("qwen3_moe"), steps=2, lr=1e-2, set=[notice.split("'")[1]])
    assert not run.events("plan")[0]["warnings"]
    luthier.export(run, "merged", "merged")
    name = "model.layers.0.mlp.experts.1.up_proj.weight"
    assert not torch.equal(weights("merged")[name], weights(tiny("qwen3_moe"))[name])


def rewrite(folder, tensors, **settings):
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_qwen3_5_keeps_all_that_its_checkpoint_has(train, tmp_path):
    base = make_model(tmp_path / "base", "qwen3_5", mtp_num_hidden_layers=1)
    rewrite(base, weights(base) | {"mtp.fc.weight": torch.randn(32, 64)})
    for name in ("preprocessor_config.json", "tokenizer.model"):
        Path(base, name).write_text("{}")
    run = train(model=base, steps=2, lr=1e-2)
    assert "carry state" in notices(run)
    assert "plain PyTorch" in run.events("plan")[0]["warnings"][0]
    luthier.export(run, "merged", "merged")
    others = {name: values for name, values in weights(base).items() if "visual" in name or "mtp" in name}
    torch.testing.assert_close({name: weights("merged")[name] for name in others}, others, rtol=0, atol=0)
    assert AutoConfig.from_pretrained("merged").text_config.mtp_num_hidden_layers == 1
    assert {"preprocessor_config.json", "tokenizer.model"} <= {path.name for path in Path("merged").iterdir()}

    for kind in (AutoModelForCausalLM, AutoModelForImageTextToText):
        by_transformers = kind.from_pretrained(base)
        by_transformers.load_adapter(run.output)
        for network in (by_transformers, PeftModel.from_pretrained(kind.from_pretrained(base), run.output)):
            torch.testing.assert_close(logits(network), logits(plain_model("merged")), rtol=0, atol=1e-3)
    further = train(model=base, steps=1, lr=0, start_from=run.path, set={"lora.rank": 4})
    torch.testing.assert_close(logits(plain_model(base, further.output)), logits(plain_model(base, run.output)))

    full = train(model=base, steps=1, method="full")
    assert AutoConfig.from_pretrained(full.output).mtp_num_hidden_layers == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"stages": [{}, {"lora": {"rank": 4, "target_modules": ["q_proj"]}}]},
        {"lora.target_pattern": r"model\.layers\.1\..*_proj", "model.add_tokens": ["<new>"]},
    ],
)
def test_any_qwen3_5_adapter_loads_on_the_whole_model(train, tiny, settings):
    run = train(model=tiny("qwen3_5"), steps=2, lr=1e-2, set=settings)
    luthier.export(run, "merged", "merged")
    whole = as_its_makers_load_it(tiny("qwen3_5"))
    whole.resize_token_embeddings(AutoConfig.from_pretrained("merged").text_config.vocab_size)
    found, expected = logits(PeftModel.from_pretrained(whole, run.output)), logits(as_its_makers_load_it("merged"))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)


def test_an_adapter_of_the_whole_qwen3_5_is_read(tiny):
    config = LoraConfig(target_modules=r".*language_model.*\.(q_proj|up_proj)", init_lora_weights=False)
    adapted = get_peft_model(as_its_makers_load_it(tiny("qwen3_5")), config)
    adapted.save_pretrained("adapter")
    luthier.export("adapter", "merged", "merged")
    torch.testing.assert_close(logits(as_its_makers_load_it("merged")), logits(adapted), rtol=0, atol=1e-3)


def test_gemma_4_takes_new_tokens_and_named_layers(train, tiny):
    rows = [{"prompt": f"what is <new> {n}", "answer": "red <new> sea"} for n in range(8)]
    settings = {"model.add_tokens": ["<new>"], "lora.target_modules": ["q_proj", "v_proj"]}
    first, second = (train(rows, model=tiny("gemma4"), steps=2, lr=1e-2, set=settings) for _ in range(2))
    assert losses(first) == losses(second)
    assert not any("vision" in name for name in weights(first.output))
    assert luthier.export(first, "merged", "merged")["logit_difference"] < 1e-3


def test_a_model_that_sees_its_answer_is_refused(train, tiny):
    with pytest.raises(InputError, match="both directions"):
        train(model=tiny("paligemma"), set={"runtime.fast_path": False})


def test_a_hub_model_s_sentencepiece_file_is_exported_with_the_new_tokens(train, tmp_path, hub):
    base = Path(make_model(tmp_path / "base", "gemma2", tokenizer=gemma_tokenizer()))
    files = {path.name: path.read_bytes() for path in base.iterdir()}
    hub.repositories["owner/gemma"] = files | {"tokenizer.model": b"pieces"}
    run = train(model="owner/gemma", steps=1, set={"model.add_tokens": ["<new>"]})
    luthier.export(run, "merged", "merged")
    assert Path("merged/tokenizer.model").read_bytes() == b"pieces"
    assert json.loads(Path("merged/added_tokens.json").read_text()) == {"<new>": 320}


@pytest.mark.parametrize("method", ["qlora", "full"])
def test_a_vision_tower_is_neither_rounded_nor_trained(train, tiny, method):
    run = train(model=tiny("mistral3"), method=method, steps=2, lr=1e-2, set={"optimizer.weight_decay": 0.5})
    luthier.export(run, "merged", "merged")
    before, after = weights(tiny("mistral3")), weights("merged")
    unchanged = {name.split(".")[0] for name in before if torch.equal(before[name], after[name]) and "proj" in name}
    changed = {name.split(".")[0] for name in before if not torch.equal(before[name], after[name])}
    assert (unchanged, changed) == ({"vision_tower", "multi_modal_projector"}, {"language_model"})


def in_fp8(name, values):
    """The stored tensors and the weight that they mean: blocks of 16 by 16, each with a scale."""
    scales = torch.rand(len(values) // 16, values.shape[1] // 16) / 100 + 0.01
    spread = scales.repeat_interleave(16, 0).repeat_interleave(16, 1)
    stored = (values / spread).to(torch.float8_e4m3fn)
    return {name: stored, f"{name}_scale_inv": scales}, stored.float() * spread


def in_mxfp4(name, values):
    """Two codes to a byte, and a power of two for every 32 of them."""
    experts, inputs, outputs = values.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
    exponents = torch.randint(-6, -3, codes.shape[:-1])
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    meant = torch.cat([sizes, -sizes])[codes] * 2.0 ** exponents[..., None]
    stored = {f"{name}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{name}_scales": exponents + 127}
    return {key: each.to(torch.uint8) for key, each in stored.items()}, meant.flatten(2).mT.contiguous()


FORMATS = {
    "fp8": ("qwen3", "_proj.weight", in_fp8, {"weight_block_size": [16, 16]}),
    "mxfp4": ("gpt_oss", "_proj", in_mxfp4, {}),
}


@pytest.mark.parametrize("method", FORMATS)
def test_a_quantized_checkpoint_trains_as_the_weights_that_it_means(train, tmp_path, method):
    architecture, ending, quantize, settings = FORMATS[method]
    packed, plain = (make_model(tmp_path / name, architecture) for name in ("packed", "plain"))
    stored, meant = {}, weights(plain)
    for name, values in weights(packed).items():
        parts, meant[name] = quantize(name, values) if name.endswith(ending) else ({name: values}, values)
        stored |= parts
    rewrite(packed, stored, quantization_config={"quant_method": method, **settings})
    rewrite(plain, meant)
    run, expected = (train(model=folder, steps=3, lr=1e-2) for folder in (packed, plain))
    assert losses(run) == pytest.approx(losses(expected), rel=1e-4)
    assert any(f"stored in {method.upper()}" in each for each in run.events("plan")[0]["warnings"])
    luthier.export(run, "merged", "merged")
    assert shapes("merged") == shapes(plain)
    torch.testing.assert_close(logits(plain_model("merged")), logits(plain_model(plain, run.output)), rtol=0, atol=1e-3)
    with pytest.raises(InputError, match="--method lora"):
        train(model=packed, method="qlora")
