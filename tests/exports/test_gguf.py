"""GGUF exports, run by real llama.cpp (`make llama-cpp`) and compared with Transformers."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
from data.test_chat_templates import BRACKETS
from helpers import ROOT, chat, plain_model
from PIL import Image
from tiny import CHATML, WORDS, make_model, make_tokenizer
from tiny_vision import as_url, asking, coloured_folder, plain_inputs
from tokenizers import AddedToken, Regex, Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoModelForImageTextToText,
    AutoTokenizer,
    GemmaTokenizer,
    LlamaTokenizer,
    PreTrainedTokenizerFast,
)
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

import luthier
from luthier import InputError
from luthier.errors import RunError
from luthier.recipe.schema import DEFAULT_MODEL

SYSTEM = 'Say "red" or \\blue,\n{{ briefly }}.'
TURNS = chat("what is 12345?  It's the sky's\n\nColour: é 音", "red", "and the sea")["messages"]
INST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.fixture
def llama_cpp(monkeypatch):
    monkeypatch.setenv("PATH", f"{ROOT / '.tools/llama.cpp/bin'}{os.pathsep}{os.environ['PATH']}")
    if not (shutil.which("llama-server") and shutil.which("llama-quantize")):
        pytest.skip("needs llama.cpp: make llama-cpp")


@contextmanager
def serving(file, *further):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def ask(path, **body):
        request = Request(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode() if body else None)
        with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
            return json.load(response)

    options = f"--host 127.0.0.1 --port {port} -t 1 -c 512 -np 1 -ctk f32 -ctv f32 -fa off --no-warmup --jinja"
    with Path("server.log").open("w") as log:
        server = subprocess.Popen(["llama-server", "-m", file, *further, *options.split()], stdout=log, stderr=log)
    try:
        deadline, health = time.monotonic() + 60, None
        while not health:
            assert server.poll() is None and time.monotonic() < deadline, Path("server.log").read_text()[-2000:]
            time.sleep(0.03)
            with suppress(OSError):
                health = ask("health")
        yield ask
    finally:
        server.kill()
        server.wait()


def lone_bytes(tokenizer):
    """Random models write broken UTF-8, which llama-server will not return. Both sides are kept from these."""
    return [token for token in range(len(tokenizer)) if "\ufffd" in tokenizer.decode([token])]


def greedy(ask, prompt, count, banned):
    options = {"temperature": 0, "return_tokens": True, "logit_bias": [[token, False] for token in banned]}
    return ask("completion", prompt=prompt, n_predict=count, **options)["tokens"]


def assert_same_as_transformers(file, network, tokenizer, turns, system=None, tolerance=0.01):
    messages = [{"role": "system", "content": system}] * bool(system) + turns
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    # llama.cpp ends at <|endoftext|> by its name, whatever the file says.
    banned = lone_bytes(tokenizer) + [token for text, token in tokenizer.vocab.items() if text == "<|endoftext|>"]
    output = network.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=16, suppress_tokens=banned)
    with serving(file) as ask:
        text = ask("apply-template", messages=turns)["prompt"]
        assert ask("tokenize", content=text, add_special=True)["tokens"] == prompt
        assert greedy(ask, prompt, 16, banned) == output[0, len(prompt) :].tolist()
        # A random model with tied tables may repeat one token, whatever its layers do.
        bias = [[token, False] for token in banned]
        answer = ask("completion", prompt=prompt, n_predict=1, n_probs=8, temperature=0, logit_bias=bias)
    found = {each["id"]: each["logprob"] for each in answer["completion_probabilities"][0]["top_logprobs"]}
    expected = network(input_ids=torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[list(found)]
    assert list(found.values()) == pytest.approx(expected.tolist(), abs=tolerance)


def split_by(pattern, *, whole_words=False, **options):
    tokenizer = make_tokenizer(**options)
    tokenizer.backend_tokenizer.model.ignore_merges = whole_words
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer


def sentencepiece(kind=LlamaTokenizer, template=INST, controls=(), strips=False):
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>", *controls, *(f"<0x{byte:02X}>" for byte in range(256))]
    learner.train_from_iterator([WORDS], trainers.BpeTrainer(vocab_size=320, special_tokens=specials))
    learnt = json.loads(learner.to_str())["model"]
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    tokenizer = kind(vocab=learnt["vocab"], merges=[tuple(pair) for pair in learnt["merges"]], **roles)
    tokenizer.backend_tokenizer.add_special_tokens([AddedToken(each, rstrip=strips) for each in controls])
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        chat_template=template,
    )


def gemma_tokenizer():
    return sentencepiece(GemmaTokenizer, "{{ bos_token }}" + CHATML, ("<|im_end|>", "<|im_start|>"))


def phi3_tokenizer():
    controls = ("<|im_end|>", "<|im_start|>", "<|endoftext|>")
    return sentencepiece(partial(LlamaTokenizer, legacy=True), "{{ bos_token }}" + CHATML, controls, strips=True)


THREE_DIGITS = PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
CAPITALS, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
BY_CASE = "|".join(
    [
        *(
            rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
            for word in (f"{CAPITALS}*{LOWER}+", f"{CAPITALS}+{LOWER}*")
        ),
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 1.5, 3.0], "long_factor": [4.0] * 3}
GEMMA3 = {
    "num_hidden_layers": 6,
    "layer_types": None,
    "query_pre_attn_scalar": 4,
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}


FAMILIES = {
    "llama": ("llama", make_tokenizer, {}),
    "llama 3": (
        "llama",
        lambda: split_by(THREE_DIGITS, whole_words=True, template="{{ bos_token }}" + CHATML, adds_bos=True),
        {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    ),
    "mistral": ("mistral", sentencepiece, {"sliding_window": None, "eos_token_id": 2}),
    "qwen2": ("qwen2", lambda: split_by(PRETOKENIZE_REGEX), {"vocab_size": 336}),
    "qwen2 yarn": (
        "qwen2",
        lambda: split_by(PRETOKENIZE_REGEX),
        {
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e4,
                "factor": 4.0,
                "original_max_position_embeddings": 128,
            }
        },
    ),
    "qwen3": ("qwen3", lambda: split_by(PRETOKENIZE_REGEX), {}),
    "ministral": ("ministral", make_tokenizer, {"sliding_window": 512}),
    "gemma 2": ("gemma2", gemma_tokenizer, {}),
    "gemma 3": ("gemma3_text", gemma_tokenizer, GEMMA3),
    "gemma 3 with vision": ("gemma3", gemma_tokenizer, GEMMA3),
    "gemma 4 with vision": ("gemma4", gemma_tokenizer, {}),
    "gemma 4 with keys as values": (
        "gemma4_text",
        gemma_tokenizer,
        {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0,
        },
    ),
    "phi 3": ("phi3", phi3_tokenizer, {}),
    "phi 4 mini": (
        "phi3",
        lambda: split_by(BY_CASE),
        {
            "rope_parameters": LONG_ROPE | {"partial_rotary_factor": 0.75},
            "original_max_position_embeddings": 512,
            "max_position_embeddings": 8192,
            "tie_word_embeddings": True,
        },
    ),
    "smollm3": ("smollm3", lambda: split_by(THREE_DIGITS, whole_words=True), {}),
    "granite": ("granite", lambda: split_by(THREE_DIGITS), {"embedding_multiplier": 2.0}),
    "olmo 2": ("olmo2", lambda: split_by(THREE_DIGITS), {}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_the_prompt_and_greedy_tokens_of_transformers(llama_cpp, train, tmp_path, family):
    architecture, tokenizer, changes = FAMILIES[family]
    base = make_model(tmp_path / "base", architecture, tokenizer=tokenizer(), **changes)
    run = train(model=base, steps=2, lr=3e-3, system=SYSTEM)
    file = luthier.export(run.path, "gguf", "model.gguf", quant="F32")["file"]
    tuned = plain_model(base, run.output)
    assert_same_as_transformers(file, tuned, AutoTokenizer.from_pretrained(run.output), TURNS, SYSTEM)


@pytest.mark.parametrize(("quant", "kind"), [("F16", "F16"), ("Q8_0", "Q8_0"), ("q4_0", "Q4_0"), ("Q4_K_M", "Q4_K")])
def test_quantized_files_load_and_stay_close(llama_cpp, tiny, quant, kind):
    gguf = pytest.importorskip("gguf")
    base = tiny(hidden_size=256, intermediate_size=256, num_hidden_layers=1, initializer_range=0.05)
    report = luthier.export(base, "gguf", "out", quant=quant)
    assert sorted(path.name for path in Path("out").iterdir()) == ["Modelfile", "model.gguf"]
    assert kind in {tensor.tensor_type.name for tensor in gguf.GGUFReader(report["file"]).tensors}
    prompt, banned = list(range(40, 60)), lone_bytes(make_tokenizer())
    logits = plain_model(base)(torch.tensor([prompt])).logits[0, -1].index_fill(0, torch.tensor(banned), -torch.inf)
    likely = logits.topk(5 if "4" in quant else 1).indices
    with serving(report["file"]) as ask:
        assert greedy(ask, prompt, 1, banned)[0] in likely


@pytest.mark.real_model
def test_a_tuned_smollm2_answers_the_same_in_llama_cpp(llama_cpp):
    unprobed = {"runtime.fast_path": False, "runtime.matmul": "default", "runtime.precision": "fp32"}
    run = luthier.train(ROOT / "examples/tickets.csv", limit=2, steps=1, batch_size=2, eval_rows=0, set=unprobed)
    file = luthier.export(run.path, "gguf", "model.gguf", quant="F16")["file"]
    tuned = plain_model(DEFAULT_MODEL, run.output)
    assert_same_as_transformers(file, tuned, AutoTokenizer.from_pretrained(run.output), TURNS, tolerance=0.1)


def test_the_modelfile_has_the_system_prompt_and_stop_tokens_and_replaces_no_other(train):
    Path("Modelfile").write_text("mine")
    report = luthier.export(train(steps=1, system="Be brief.").path, "gguf", "tuned.gguf")
    lines = Path(report["modelfile"]).read_text().splitlines()
    assert {"FROM ./tuned.gguf", 'SYSTEM """Be brief."""', 'PARAMETER stop "<|im_end|>"'} <= set(lines)
    assert r"<|im_start|>assistant\n" in next(line for line in lines if line.startswith("TEMPLATE"))
    assert Path("Modelfile").read_text() == "mine"


def test_what_cannot_be_converted_is_refused_with_an_alternative(tiny, monkeypatch, tmp_path_factory):
    with pytest.raises(InputError, match="convert_hf_to_gguf"):
        luthier.export(tiny("gpt2"), "gguf", "model.gguf")
    tuned_yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "attention_factor": 2.0}
    with pytest.raises(InputError, match="yarn RoPE scaling with attention_factor"):
        luthier.export(make_model(tmp_path_factory.mktemp("yarn"), rope_parameters=tuned_yarn), "gguf", "model.gguf")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match="llama-quantize on the PATH"):
        luthier.export(tiny(), "gguf", "model.gguf", quant="Q4_K_M")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("out", ["model.gguf", "folder"])
def test_a_file_that_fails_its_check_is_not_kept(tiny, monkeypatch, out):
    monkeypatch.setattr("luthier.exports.gguf.writing.LARGEST_ERROR", 1e-6)
    with pytest.raises(RunError, match="not kept"):
        luthier.export(tiny(), "gguf", out, quant="Q4_0")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("template", [CHATML, BRACKETS])
def test_llama_cpp_writes_tools_as_training_did_for_a_template_without_them(llama_cpp, train, inspect, tiny, template):
    Path("chat.jinja").write_text(template)
    options = {"template": "chat.jinja", "system": "Be brief.", "model": tiny(max_position_embeddings=4096)}
    file = luthier.export(train(steps=1, **options), "gguf", "model.gguf", quant="F32")["file"]
    calls = [{"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "sky"}'}}] * 2
    turns = [TURNS[2], {"role": "assistant", "tool_calls": calls}, *[{"role": "tool", "content": "blue"}] * 2]
    tools = [{"type": "function", "function": {"name": "weather", "description": "Sky", "parameters": {}}}]
    row = {"messages": [*turns, {"role": "assistant", "content": "yes"}], "tools": tools}
    (item,) = inspect([row], train_on="last", **options)["preview"]
    with serving(file) as ask:
        assert ask("apply-template", messages=turns, tools=tools)["prompt"] == item["spans"][0]["text"]


@pytest.mark.parametrize(("size", "shape", "opening"), [(32, (32, 32), "\n\n"), (64, (64, 32), "")])
def test_llama_cpp_sees_a_picture_as_transformers_does(llama_cpp, train, seeing, size, shape, opening):
    """It puts an empty line before the whole picture even when no tiles come first."""
    settings = {"method": "full", "lr": 3e-3, "steps": 30, "set": {"model.picture_size": size}}
    run = train(coloured_folder("data", 4), model=seeing(), **settings)
    report = luthier.export(run, "gguf", "tuned.gguf", quant="F32")
    network = AutoModelForImageTextToText.from_pretrained(run.output)
    with serving(report["file"], "--mmproj", report["mmproj"]) as ask:
        for colour in ("red", "blue"):
            image = Image.new("RGB", shape, colour)
            image.paste("gray", (0, 0, 10, 16))
            inputs = plain_inputs(run.output, "idefics3", [asking("the", opening, image)], for_reply=True)
            expected = network(**inputs).logits[0, -1].log_softmax(-1)
            turns = [asking("the")]
            turns[0]["content"].append({"type": "image_url", "image_url": {"url": as_url(image)}})
            answer = ask("v1/chat/completions", messages=turns, max_tokens=1, logprobs=True, top_logprobs=3)
            assert answer["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
            for each in answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]:
                assert each["logprob"] == pytest.approx(expected[each["id"]].item(), abs=0.05)


def test_a_run_on_text_needs_no_image_processor(train, seeing):
    model = Path(shutil.copytree(seeing(), "blind"))
    for path in model.glob("*processor_config.json"):
        path.unlink()
    report = luthier.export(train(model=model, eval_rows=3), "gguf", "tuned.gguf")
    assert "mmproj" not in report and "text side alone" in " ".join(report["warnings"])
