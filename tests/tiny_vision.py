"""Tiny random vision-language models, small pictures, and plain Transformers' reading of both."""

import base64
import io
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from tiny import QWEN_TOWER, TOWER, make_config, make_tokenizer
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageTextToText,
    AutoTokenizer,
    Gemma3ImageProcessorPil,
    Gemma3Processor,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    Qwen2VLImageProcessorPil,
)

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3")
TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
SPECIAL = ["<image>", "<fake_token_around_image>", "<global-img>", "<boi>", "<eoi>", "<end_of_utterance>", *TILES]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PICTURE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MARKERS = {"idefics3": "<image>", "gemma3": "<boi>"}


def _config_and_processor(family, ids, size):
    qwen_tokens = {"image_token_id": ids["<image>"], "vision_start_token_id": ids["<boi>"]}
    qwen_tokens |= {"vision_end_token_id": ids["<eoi>"], "video_token_id": ids["<global-img>"]}
    qwen_processor = Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 256, "longest_edge": 4096})
    rope = {"rope_parameters": {"rope_theta": 1e2, "mrope_section": [2, 1, 1]}}
    siglip = TOWER | {"image_size": 32, "patch_size": 8, "intermediate_size": 24}  # llama.cpp swaps square MLP layers.
    text, tower, settings, processor = {
        "idefics3": (
            ("llama", {}),
            siglip,
            {"scale_factor": 2, "image_token_id": ids["<image>"], "pad_token_id": 0},
            Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32}),
        ),
        "qwen2_5_vl": (
            ("qwen2_5_vl_text", rope),
            QWEN_TOWER | {"patch_size": 4, "window_size": 16, "fullatt_block_indexes": [0]},
            qwen_tokens,
            qwen_processor,
        ),
        "qwen3_vl": (
            ("qwen3_vl_text", rope),
            QWEN_TOWER | {"patch_size": 4, "deepstack_visual_indexes": [0], "num_position_embeddings": 16},
            qwen_tokens,
            qwen_processor,
        ),
        "gemma3": (
            ("gemma3_text", {}),
            siglip,
            {"mm_tokens_per_image": 16, "image_token_index": ids["<image>"]}
            | {"boi_token_index": ids["<boi>"], "eoi_token_index": ids["<eoi>"]},
            Gemma3ImageProcessorPil(size={"height": 32, "width": 32}),
        ),
    }[family]
    text = make_config(text[0], vocab_size=size, **text[1]).to_dict()
    return AutoConfig.for_model(family, text_config=text, vision_config=tower, **settings), processor


def make_seeing_model(folder, family):
    tokenizer = make_tokenizer(TEMPLATE.replace("PICTURE", MARKERS.get(family, "<boi><image><eoi>")))
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    if family == "idefics3":
        tokenizer.add_tokens(["\n\n"])  # llama.cpp needs it as one token.
    config, processor = _config_and_processor(family, tokenizer.get_vocab(), len(tokenizer))
    torch.manual_seed(0)
    network = AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if parameter.ndim == 1 or "projection" in name:
                parameter += 0.1 * torch.randn_like(parameter)
    for each in (network, tokenizer, processor):
        each.save_pretrained(folder)
    return str(folder)


def picture(number, size=(40, 24), colour=None):
    """Noise, over a colour if one is given."""
    pixels = np.random.default_rng(number).integers(0, 256, (size[1], size[0], 3), np.uint8)
    noise = Image.fromarray(pixels)
    return Image.blend(Image.new("RGB", size, colour), noise, 0.2) if colour else noise


def saved(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return str(path)


def as_bytes(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def as_url(image):
    return f"data:image/png;base64,{base64.b64encode(as_bytes(image)).decode()}"


def coloured_folder(folder, count=12, first=0):
    for colour in ("red", "blue", "green"):
        for number in range(first, first + count):
            saved(picture(number, colour=colour), f"{folder}/{colour}/{number}.png")
    return str(folder)


def plain_inputs(folder, family, messages, *, for_reply=False):
    """By the family's own processor. Qwen's cannot be built without torchvision, so its one rule stands here."""
    extra = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens=extra)
    sizing = AutoImageProcessor.from_pretrained(folder)
    parts = [part for each in messages if isinstance(each["content"], list) for part in each["content"]]
    images = [part["image"] for part in parts if part["type"] == "image"]
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=for_reply)
    if not images:
        return {"input_ids": tokenizer(text, return_tensors="pt")["input_ids"]}
    if family == "idefics3":
        return dict(Idefics3Processor(sizing, tokenizer, 4)(text=text, images=[images], return_tensors="pt"))
    if family == "gemma3":
        return dict(Gemma3Processor(sizing, tokenizer, None, 16)(text=text, images=[images], return_tensors="pt"))
    inputs, (text, *rest) = dict(sizing(images=images, return_tensors="pt")), text.split("<image>")
    for grid, after in zip(inputs["image_grid_thw"], rest, strict=True):
        text += "<image>" * int(grid.prod() // 4) + after
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    return inputs | {"input_ids": ids, "mm_token_type_ids": (ids == tokenizer.image_token_id).long()}


def asking(*parts):
    """A user's message of texts and pictures."""
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return {"role": "user", "content": content}


def plain_reply(network, folder, family, messages, tokens):
    inputs = plain_inputs(folder, family, messages, for_reply=True)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    found = network.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=tokenizer.eos_token_id)
    return tokenizer.decode(found[0, inputs["input_ids"].shape[1] :]).removesuffix(tokenizer.eos_token)
