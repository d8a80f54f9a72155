import json
from pathlib import Path

import datasets
import pytest
import yaml
from helpers import plain_model, shared, write_jsonl

import luthier
from luthier import InputError
from luthier.recipe.loading import load_recipe


def with_tiny_models(name, tiny):
    text = shared(f"script-configs/{name}").read_text()
    for size, folder in (("135M", tiny()), ("360M", tiny(num_hidden_layers=3))):
        text = text.replace(f"HuggingFaceTB/SmolLM2-{size}-Instruct", folder)
    Path(name).write_text(text.replace("context_length: 1024", "context_length: 512"))
    return name


def test_cloud_config(cli, tiny):
    rows = [{"conversations": [{"input_ids": [5] * (n + 2)}], "prompt_number": n} for n in reversed(range(32))]
    config, data = with_tiny_models("cloud.json", tiny), write_jsonl("rows.jsonl", rows)
    assert cli("train", "--config", config, "--dataset", data, "--output_dir", "out", "--eval-rows", 0)[0] == 0
    assert [event["tokens"] for event in luthier.Run("out").events("step")] == [
        sum(range(2, 18)),
        sum(range(18, 34)),
    ] * 3
    expected = [
        "lora_adapter/adapter_config.json",
        "tokenizer/tokenizer.json",
        "training_config.json",
        "RESEARCH_TRAINING_ONLY",
    ]
    assert all(Path("out", name).exists() for name in [*expected, "tensorboard"])
    active = []
    run = luthier.train(
        data,
        config=config,
        steps=1,
        on_event=lambda e: e["event"] == "step" and active.append(Path("TRAINING_ACTIVE").exists()),
    )
    assert (active, Path("TRAINING_ACTIVE").exists(), run.result["after"]["examples"]) == ([True], False, 3)
    assert "training_config.dataloader_num_workers" in cli("convert", config)[1]


def test_staged_config(tiny):
    for split in ("train", "test"):
        rows = [{"text": f"{split} {n}\n\nred", "prompt_turns": 1} for n in range(16)]
        datasets.Dataset.from_list(rows).save_to_disk(f"stories/{split}")
    run = luthier.train(config=with_tiny_models("staged.yaml", tiny))
    assert [(event["stage"], event["examples"]) for event in run.events("step")] == [(1, 8)] * 2 + [(2, 4)] * 4
    assert plain_model(tiny(), "storyteller-lora").peft_config["default"].rank_pattern["q_proj"] == 24
    assert json.loads(Path("storyteller/config.json").read_text())["dtype"] == "bfloat16"
    assert not any(b"not-a-real-key" in path.read_bytes() for path in run.path.rglob("*") if path.is_file())


def test_distill_config(tiny):
    for subset in ("plays", "maths"):
        Path("corpus", subset).mkdir(parents=True)
        write_jsonl(f"corpus/{subset}/train.jsonl", [{"text": f"{subset} {n} " * 5} for n in range(250)])
    run = luthier.train(config=with_tiny_models("distill.yaml", tiny))
    plan = run.events("plan")[0]
    assert (run.path.name, plan["rows"], plan["held_out"], plan["batch_size"], plan["method"]) == (
        "small-student",
        400,
        16,
        8,
        "full",
    )
    assert all(
        each["loss"] == pytest.approx(2 * each["kl"] + 0.5 * each["cross_entropy"], rel=1e-4)
        for each in run.events("step")
    )


def write_config(**settings):
    Path("config.yaml").write_text(yaml.safe_dump(settings))
    return "config.yaml"


def test_axolotl_config(tiny, cli):
    data = write_jsonl("rows.jsonl", [{"instruction": f"q{n}", "input": "", "output": "red"} for n in range(20)])
    settings = {"base_model": tiny(), "datasets": [{"path": data, "type": "alpaca"}], "adapter": "lora", "lora_r": 4}
    settings |= {"micro_batch_size": 2, "gradient_accumulation_steps": 3, "val_set_size": 0.1, "flash_attention": True}
    plan = luthier.train(config=write_config(**settings)).events("plan")[0]
    assert (plan["steps"], plan["held_out"], "### Response:\nred" in plan["preview"][0]["text"]) == (3, 2, True)
    Path("converted.yaml").write_text(cli("convert", "config.yaml")[1])
    assert load_recipe("converted.yaml") == load_recipe("config.yaml")
    assert load_recipe("config.yaml").notes == ("These keys have no effect here: flash_attention.",)
    assert load_recipe("config.yaml", {"devices": 2}).training.batch_size == 12
    for wrong, message in (({"rl": "dpo"}, "only supervised"), ({"learning_rat": 1}, "Did you mean learning_rate")):
        with pytest.raises(InputError, match=message):
            load_recipe(write_config(**settings, **wrong))


def test_llama_factory_config(tiny):
    Path("data").mkdir()
    write_jsonl("data/a.jsonl", [{"ask": "sky?", "say": "blue", "output": "wrong"}] * 3)
    write_jsonl("data/b.jsonl", [{"talk": [{"who": "me", "said": "sea?"}, {"who": "it", "said": "green"}]}])
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"}
    info = {
        "a": {"file_name": "a.jsonl", "columns": {"prompt": "ask", "response": "say"}},
        "b": {"file_name": "b.jsonl", "formatting": "sharegpt", "columns": {"messages": "talk"}, "tags": tags},
    }
    Path("data/dataset_info.json").write_text(json.dumps(info))
    config = write_config(model_name_or_path=tiny(), stage="sft", dataset="a, b", max_samples=2, lora_target="all")
    assert [each["trained"][:4] for each in luthier.inspect(config=config)["preview"]] == ["blue", "blue", "gree"]
    assert luthier.train(config=config).recipe.lora.rank == 8
