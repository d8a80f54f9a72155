import json
from pathlib import Path

import datasets
import pytest
import yaml
from helpers import chat, plain_model, weights, write_jsonl

import luthier
from luthier import InputError
from luthier.recipe.files import parse_yaml
from luthier.recipe.loading import load_recipe

TESTS = Path(__file__).parent.parent
ALPACA_ROWS = [{"instruction": f"q{n}", "input": "", "output": "red"} for n in range(20)]


def with_tiny_models(name, tiny):
    text = (TESTS / "configs" / name).read_text()
    Path(name).write_text(text.replace("STUDENT", tiny()).replace("TEACHER", tiny(num_hidden_layers=3)))
    return name


def write_config(**settings):
    Path("config.yaml").write_text(yaml.safe_dump(settings, sort_keys=False))
    return "config.yaml"


def axolotl(dataset=None, **settings):
    entry = {"path": "owner/rows", "type": "alpaca"} | (dataset or {})
    return write_config(**{"base_model": "owner/model", "adapter": "lora", "datasets": [entry]} | settings)


def llama_factory(entry=None, **settings):
    Path("data").mkdir(exist_ok=True)
    Path("data/dataset_info.json").write_text(json.dumps({"a": entry or {"file_name": "a.jsonl"}}))
    return write_config(**{"model_name_or_path": "owner/model", "dataset": "a"} | settings)


def v1(**settings):
    return write_config(**{"model": "owner/model", "train_dataset": "owner/rows"} | settings)


def script(name, section, **changes):
    settings = parse_yaml((TESTS / "configs" / name).read_text(), name)
    (settings[section] if section else settings).update(changes)
    return write_config(**settings)


def idle_keys(recipe):
    return " ".join(note for note in recipe.notes if "no effect" in note)


def refusal(config):
    with pytest.raises(InputError) as raised:
        load_recipe(config)
    return str(raised.value)


def preview(config):
    return luthier.inspect(config=config, rows=100, eval_rows=0, order="file")["preview"]


def test_cloud_config(cli, tiny):
    rows = [{"conversations": [{"input_ids": [5] * (n + 2)}], "position": n} for n in reversed(range(32))]
    config, data = with_tiny_models("cloud.json", tiny), write_jsonl("rows.jsonl", rows)
    assert cli("train", "--config", config, "--dataset", data, "--output_dir", "out", "--eval-rows", 0)[0] == 0
    tokens = [event["tokens"] for event in luthier.Run("out").events("step")]
    assert tokens == [sum(range(2, 18)), sum(range(18, 34))] * 2
    assert json.loads(Path("out/merged/config.json").read_text())["rope_parameters"]["factor"] == 1.5
    expected = [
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
    assert (active, Path("TRAINING_ACTIVE").exists(), run.result["after"]["examples"]) == ([True], False, 10)
    assert "training_config.dataloader_num_workers" in cli("convert", config)[1]


def test_staged_config(tiny):
    for split in ("train", "test"):
        rows = [{"text": f"{split} {n}\n\nred", "prompt_turns": 1} for n in range(16)]
        datasets.Dataset.from_list(rows).save_to_disk(f"colours/{split}")
    run = luthier.train(config=with_tiny_models("staged.yaml", tiny))
    assert [(event["stage"], event["examples"]) for event in run.events("step")] == [(1, 8)] * 2 + [(2, 4)] * 4
    assert plain_model(tiny(), "painter-lora").peft_config["default"].rank_pattern["q_proj"] == 6 + 2
    assert json.loads(Path("painter/config.json").read_text())["dtype"] == "bfloat16"
    assert not any(b"made-up-secret" in path.read_bytes() for path in run.path.rglob("*") if path.is_file())


def test_distill_config(tiny):
    for subset in ("woods", "glues"):
        Path("corpus", subset).mkdir(parents=True)
        write_jsonl(f"corpus/{subset}/train.jsonl", [{"text": f"{subset} {n} " * 5} for n in range(80)])
    run = luthier.train(config=with_tiny_models("distill.yaml", tiny))
    plan, steps = run.events("plan")[0], run.events("step")
    assert (run.path.name, plan["method"]) == ("pupil", "full")
    assert (plan["rows"], plan["held_out"], plan["batch_size"]) == (120, 10, 6)
    expected = [0.25 * 3**2 * step["kl"] + 0.75 * step["cross_entropy"] for step in steps]
    assert steps and [step["loss"] for step in steps] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["cloud.json", "staged.yaml", "distill.yaml"])
def test_every_key_of_a_script_is_known(name):
    assert "does not know" not in " ".join(load_recipe(TESTS / "configs" / name).notes)


def test_axolotl_config(tiny, cli):
    settings = {"base_model": tiny(), "lora_r": 4, "micro_batch_size": 2, "gradient_accumulation_steps": 3}
    config = axolotl(
        {"path": write_jsonl("rows.jsonl", ALPACA_ROWS)}, **settings, val_set_size=0.1, flash_attention=True
    )
    plan = luthier.train(config=config).events("plan")[0]
    assert (plan["steps"], plan["held_out"], "### Response:\nred" in plan["preview"][0]["text"]) == (3, 2, True)
    Path("converted.yaml").write_text(cli("convert", config)[1])
    assert load_recipe("converted.yaml") == load_recipe(config)
    assert load_recipe(config).notes == ("These keys have no effect here: flash_attention.",)
    assert load_recipe(config, {"devices": 2}).training.batch_size == 12


def test_the_faulty_axolotl_sample_is_refused_for_both_keys_at_once():
    lines = refusal(TESTS / "inputs/axolotl.yml").splitlines()
    assert sorted(line.split(": ")[1] for line in lines) == ["relora", "unfrozen_parameters"]
    assert all("Remove it" in line for line in lines)


def test_the_rest_of_that_sample_is_honoured(tiny):
    settings = yaml.safe_load((TESTS / "inputs/axolotl.yml").read_text())
    settings |= {"base_model": tiny(), "relora": False, "unfrozen_parameters": []}
    write_jsonl("rows.jsonl", ALPACA_ROWS)
    recipe = load_recipe(write_config(**settings))
    assert (recipe.training.batch_size, recipe.data.sources[0].split, recipe.notes) == (32, "train[:20%]", ())
    run = luthier.train(config="config.yaml", eval_rows=0)
    assert [step["examples"] for step in run.events("step")] == [4]
    adapted = plain_model(tiny(), run.output).named_modules()
    assert {name.split(".")[-2] for name, _ in adapted if name.endswith(".lora_A")} == {"q_proj", "v_proj"}


PAIRS = [{"ask": f"q{n}", "win": "blue", "lose": "red"} for n in range(4)]
PREFERRING = [
    (
        axolotl,
        {"rl": "dpo", "rl_beta": 0.3, "dpo_label_smoothing": 0.1, "rpo_alpha": 0.5},
        "dpo",
        {"beta": 0.3, "label_smoothing": 0.1, "supervised": 0.5},
    ),
    (axolotl, {"rl": "ipo"}, "dpo", {"beta": 0.1, "variant": "ipo"}),
    (axolotl, {"rl": "orpo", "orpo_alpha": 0.2}, "orpo", {"beta": 0.2}),
    (axolotl, {"rl": "kto", "rl_beta": 0.5, "kto_desirable_weight": 0.2}, "kto", {"beta": 0.5, "good_weight": 0.2}),
    (
        axolotl,
        {"rl": "simpo", "rl_beta": 2, "cpo_alpha": 0, "simpo_gamma": 1},
        "simpo",
        {"beta": 2, "margin": 1, "supervised": 0},
    ),
    (llama_factory, {"stage": "dpo", "pref_beta": 0.2, "pref_ftx": 0.1}, "dpo", {"beta": 0.2, "supervised": 0.1}),
    (llama_factory, {"stage": "dpo", "pref_loss": "orpo"}, "orpo", {"beta": 0.1, "supervised": 1}),
    (llama_factory, {"stage": "kto", "kto_rejected_weight": 2}, "kto", {"beta": 0.1, "bad_weight": 2}),
]


@pytest.mark.parametrize(("write", "keys", "objective", "loss"), PREFERRING)
def test_preference_configs_convert_and_read_their_pairs(tiny, write, keys, objective, loss):
    Path("data").mkdir()
    write_jsonl("data/a.jsonl", PAIRS)
    if write is axolotl:
        columns = {"field_prompt": "ask", "field_chosen": "win", "field_rejected": "lose"}
        config = axolotl({"path": "data/a.jsonl", "type": columns}, base_model=tiny(), **keys)
    else:
        entry = {
            "file_name": "a.jsonl",
            "ranking": True,
            "columns": {"prompt": "ask", "chosen": "win", "rejected": "lose"},
        }
        config = llama_factory(entry, model_name_or_path=tiny(), **keys)
    recipe = load_recipe(config)
    assert (recipe.objective, recipe.loss.model_dump(exclude_defaults=True), idle_keys(recipe)) == (objective, loss, "")
    shown = luthier.inspect(config=config)["preview"][:2]
    assert [(each["side"], each["trained"]) for each in shown] == [
        ("chosen", "blue<|im_end|>"),
        ("rejected", "red<|im_end|>"),
    ]


def test_a_preference_loss_that_luthier_lacks_is_refused():
    assert "dpo_loss_type: Luthier has no" in refusal(
        axolotl({"type": "chatml.intel"}, rl="dpo", dpo_loss_type=["hinge"])
    )
    assert "ref_model: Luthier has no" in refusal(llama_factory(stage="dpo", ref_model="owner/other"))
    assert "pref_loss: Luthier has no" in refusal(llama_factory(stage="dpo", pref_loss="hinge"))


JOB_CHANGING = [
    (axolotl, "diffusion", {"noise_schedule": "cosine"}),
    (axolotl, "qat", {"weight_dtype": "int4"}),
    (axolotl, "lisa_n_layers", 4),
    (axolotl, "use_eaft", True),
    (axolotl, "liger_use_token_scaling", True),
    (axolotl, "embedding_lr", 1e-5),
    (axolotl, "rl", "ebft"),
    (axolotl, "plugins", ["axolotl.integrations.spectrum.SpectrumPlugin"]),
    (axolotl, "plugins", ["mine.NewPlugin"]),
    (axolotl, "adapter", "llama-adapter"),
    (axolotl, "optimizer", "muon"),
    (axolotl, "optim_args", {"amsgrad": True}),
    (axolotl, "lr_scheduler", "one_cycle"),
    (axolotl, "chat_template_kwargs", {"enable_thinking": False}),
    (axolotl, "resume_from_checkpoint", "out/checkpoint-5"),
    (llama_factory, "use_dft_loss", True),
    (llama_factory, "use_newer_loss", True),
    (llama_factory, "use_muon", True),
    (llama_factory, "label_smoothing_factor", 0.1),
    (llama_factory, "rope_scaling", "yarn"),
    (llama_factory, "train_from_scratch", True),
    (llama_factory, "stage", "rm"),
    (llama_factory, "finetuning_type", "freeze"),
    (llama_factory, "adapter_name_or_path", "first,second"),
    (lambda **keys: script("staged.yaml", None, **keys), "optim", "lion_8bit"),
    (v1, "optim_config", {"name": "muon"}),
    (v1, "peft_config", {"name": "freeze"}),
    (v1, "pref_loss", "orpo"),
]


@pytest.mark.parametrize(("write", "key", "value"), JOB_CHANGING)
def test_a_key_for_another_job_is_refused_unless_it_is_off(write, key, value):
    message = refusal(write(**{key: value}))
    assert message.startswith(f"config.yaml: {key}") and "Luthier has no" in message
    for off in (None, type(value)()):
        assert key not in idle_keys(load_recipe(write(**{key: off})))


@pytest.mark.parametrize(
    "entry",
    [{"train_on_eos": "none"}, {"roles_to_train": ["user"]}, {"drop_system_message": True}, {"shards": 4}],
)
def test_a_data_set_key_that_changes_the_tokens_is_refused(entry):
    assert f"datasets.0.{next(iter(entry))}: Luthier has no" in refusal(axolotl({"type": "chat_template"} | entry))


@pytest.mark.parametrize(("name", "section"), [("cloud.json", "training_config"), ("distill.yaml", "training")])
def test_scripts_refuse_trainer_arguments_that_change_the_job(name, section):
    assert f"{section}.label_smoothing_factor" in refusal(script(name, section, label_smoothing_factor=0.1))


def test_a_lacking_feature_is_named_before_a_missing_file():
    config = write_config(model_name_or_path="owner/model", dataset="a", use_dft_loss=True)
    assert "use_dft_loss" in refusal(config)


@pytest.mark.parametrize(
    "write",
    [axolotl, llama_factory, v1, lambda **keys: script("staged.yaml", None, **keys)],
)
def test_an_unknown_key_is_named_and_never_called_idle(write):
    recipe = load_recipe(write(sparkle="private-value"))
    assert recipe.notes[0].startswith("Luthier does not know these keys, and trains without them: sparkle.")
    assert "sparkle" not in idle_keys(recipe) and "private-value" not in recipe.model_dump_json()


@pytest.mark.parametrize(
    ("typo", "meant"), [("learning_rat", "learning_rate"), ("Lora-R", "lora_r"), ("lisa_n_layer", "lisa_n_layers")]
)
def test_typos(typo, meant):
    assert f"Did you mean {meant}?" in refusal(axolotl(**{typo: 1}))


def test_known_keys_are_no_typos_of_each_other():
    assert "adam_beta3" in idle_keys(load_recipe(axolotl(adam_beta3=0.9, adam_epsilon2=1e-8)))


def test_messages_hold_no_values():
    assert "hf_secret" not in refusal(axolotl(lora_r="hf_secret"))
    assert "hf_secret" not in refusal(axolotl({"path": "https://me:hf_secret@example.org/rows.json"}))
    assert "hf_secret" not in load_recipe(llama_factory(hf_hub_token="hf_secret")).model_dump_json()


@pytest.mark.parametrize(
    ("write", "settings", "path", "expected"),
    [
        (axolotl, {"model_config": {"rope_theta": 5}}, "model.config", {"rope_theta": 5}),
        (axolotl, {"tokens": [" a,b"], "special_tokens": {"pad_token": "<p>"}}, "model.add_tokens", (" a,b",)),
        (axolotl, {"special_tokens": {"additional_special_tokens": ["<x>"]}}, "model.add_tokens", ("<x>",)),
        (axolotl, {"tokens": {"pad_token": "<p>"}}, "model.add_tokens", ()),
        (axolotl, {"warmup_steps": 0}, "optimizer.warmup", 0),
        (axolotl, {"cosine_min_lr_ratio": 0.1}, "optimizer.schedule_options", {"min_lr_rate": 0.1}),
        (axolotl, {"optimizer": "adamw_torch_4bit"}, "optimizer.name", "adamw_8bit"),
        (axolotl, {"optimizer": "galore_adamw", "optim_args": "rank=4, scale=1"}, "optimizer.galore.rank", 4),
        (axolotl, {"peft_layers_to_transform": [0]}, "lora.options", {"layers_to_transform": [0]}),
        (axolotl, {"peft": {"loftq_config": {"loftq_bits": 4}}}, "lora.loftq", True),
        (axolotl, {"lora_target_modules": ["q_proj", ".*up"]}, "lora.target_pattern", r"(?:(.*\.)?q_proj)|(?:.*up)"),
        (axolotl, {"lora_target_modules": "q_proj, v_proj"}, "lora.target_modules", ("q_proj", "v_proj")),
        (axolotl, {"bnb_config_kwargs": {"bnb_4bit_quant_type": "fp4"}}, "quantization.type", "fp4"),
        (axolotl, {"adapter": ""}, "method", "full"),
        (axolotl, {"bf16": "true"}, "runtime.precision", "bf16"),
        (axolotl, {"curriculum_sampling": True}, "data.order", "file"),
        (axolotl, {"excess_length_strategy": "raise"}, "data.overlong", "error"),
        (axolotl, {"pretraining_dataset": "owner/text", "max_steps": 5}, "data.stream", True),
        (llama_factory, {"use_galore": True, "finetuning_type": "full"}, "optimizer.galore.rank", 16),
        (llama_factory, {"early_stopping_steps": 2, "eval_steps": 5}, "eval.patience", 2),
        (llama_factory, {"eval_dataset": "a", "val_size": 0}, "eval.rows", None),
        (llama_factory, {"stage": "pt", "packing": False}, "data.pack_text", False),
        (llama_factory, {"pure_bf16": True}, "runtime.precision", "bf16"),
        (v1, {"micro_batch_size": 2, "global_batch_size": 8}, "training.batch_size", 8),
        (v1, {}, "method", "full"),
        (v1, {"peft_config": {"name": "lora"}, "quant_config": {"name": "bnb"}}, "method", "qlora"),
    ],
)
def test_a_key_is_honoured(write, settings, path, expected):
    value = load_recipe(write(**settings))
    for name in path.split("."):
        value = getattr(value, name)
    assert value == expected


def test_a_script_takes_a_pattern_of_layers():
    lora = load_recipe(script("cloud.json", "lora_config", target_modules=r".*\.(q|v)_proj")).lora
    assert (lora.target_modules, lora.target_pattern) == ((), r".*\.(q|v)_proj")


def test_batch_sizes_that_disagree_are_refused():
    assert "batch_size" in refusal(axolotl(batch_size=32, micro_batch_size=2, gradient_accumulation_steps=2))


def test_expert_parameters_are_adapted(tiny):
    targets = {"lora_target_modules": ["q_proj"], "lora_target_parameters": ["experts.down_proj"]}
    config = axolotl({"path": write_jsonl("rows.jsonl", ALPACA_ROWS)}, base_model=tiny("mixtral"), **targets)
    adapter = weights(luthier.train(config=config, steps=3, eval_rows=0).output)
    moved = [bool(tensor.any()) for name, tensor in adapter.items() if "experts" in name and "lora_B" in name]
    assert moved and all(moved)


def test_data_files_are_read_whatever_their_names(tiny):
    for name in ("train", "test"):
        write_jsonl(f"{name}.jsonl", [{"instruction": "q", "output": name}])
    entry = {"path": "json", "data_files": ["train.jsonl", "test.jsonl"], "split": "train"}
    assert [item["trained"][:4] for item in preview(axolotl(entry, base_model=tiny()))] == ["trai", "test"]
    sources = load_recipe(axolotl(entry | {"path": "owner/rows", "data_files": ["a.json", "b.json"]})).data.sources
    assert [(source.files, source.split) for source in sources] == [("a.json", None), ("b.json", None)]


def test_held_out_hub_data_has_each_tools_own_split():
    recipe = load_recipe(axolotl(test_datasets=[{"path": "owner/rows", "type": "alpaca"}]))
    assert recipe.eval.data[0].split == "test"
    assert load_recipe(llama_factory({"hf_hub_url": "owner/rows"}, eval_dataset="a")).eval.data[0].split == "train"


def test_a_custom_type_writes_its_own_prompt(tiny):
    rows = [{"q": "sky?", "hint": "up", "a": "blue"}, {"q": "sea?", "hint": "", "a": "green", "system": "Guess."}]
    kind = {"field_instruction": "q", "field_input": "hint", "field_output": "a", "system_prompt": "Be {brief}."}
    kind |= {"system_format": "({system}) ", "format": "{instruction}/{input}=", "no_input_format": "{instruction}="}
    first, second = preview(axolotl({"path": write_jsonl("rows.jsonl", rows), "type": kind}, base_model=tiny()))
    assert "(Be {brief}.) sky?/up=blue" in first["text"] and first["trained"].startswith("blue")
    assert "(Guess.) sea?=green" in second["text"]


def test_a_built_in_type_in_another_style(tiny):
    data = write_jsonl("rows.jsonl", [{"INSTRUCTION": "sky?", "RESPONSE": "blue"}])
    text = preview(axolotl({"path": data, "type": "oasst:chat"}, base_model=tiny()))[0]["text"]
    assert "SYSTEM: Below is an instruction" in text and "request.\nUSER: sky?\nASSISTANT:blue" in text


JINJA = (
    "{% for turn in messages %}[{{ turn.role }}]{{ turn.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"chat_template": "jinja", "chat_template_jinja": JINJA}, "[assistant]blue"),
        ({"chat_template_jinja": "mine.jinja"}, "[assistant]blue"),
        ({"chat_template": "chatml"}, "<|im_start|>user\nsky?<|im_end|>\n<|im_start|>assistant\nblue<|im_end|>"),
    ],
)
def test_a_chat_template_is_honoured(tiny, settings, expected):
    Path("mine.jinja").write_text(JINJA)
    entry = {"path": write_jsonl("rows.jsonl", [chat("sky?", "blue")]), "type": "chat_template"}
    assert expected in preview(axolotl(entry, base_model=tiny(), **settings))[0]["text"]


def test_what_may_change_the_tokens_is_never_called_idle():
    configs = {
        "chat_template": lambda: axolotl({"type": "chat_template"}, chat_template="llama3"),
        "special_tokens.eos_token": lambda: axolotl(special_tokens={"eos_token": "<end>"}),
        "sample_packing": lambda: axolotl(sample_packing=True),
        "template": lambda: llama_factory(template="llama3"),
    }
    for key, write in configs.items():
        recipe = load_recipe(write())
        assert any(note.startswith(key) for note in recipe.notes) and not idle_keys(recipe)


def test_another_end_token_than_a_local_tokenizers_is_refused(tiny):
    own = json.loads(Path(tiny(), "tokenizer_config.json").read_text())["eos_token"]
    assert load_recipe(axolotl(base_model=tiny(), special_tokens={"eos_token": own})).notes == ()
    assert "special_tokens.eos_token" in refusal(axolotl(base_model=tiny(), special_tokens={"eos_token": "<new>"}))


def test_llama_factory_config(tiny):
    Path("data").mkdir()
    write_jsonl("data/a.jsonl", [{"ask": "sky?", "say": "blue", "output": "wrong", "input": "unnamed"}] * 3)
    write_jsonl("data/b.jsonl", [{"talk": [{"who": "me", "said": "sea?"}, {"who": "it", "said": "green"}]}])
    tags = {"role_tag": "who", "content_tag": "said", "user_tag": "me", "assistant_tag": "it"}
    info = {
        "a": {"file_name": "a.jsonl", "columns": {"prompt": "ask", "response": "say"}},
        "b": {"file_name": "b.jsonl", "formatting": "sharegpt", "columns": {"messages": "talk"}, "tags": tags},
    }
    Path("data/dataset_info.json").write_text(json.dumps(info))
    config = write_config(model_name_or_path=tiny(), stage="sft", dataset="a, b", max_samples=2, lora_target="all")
    examples = preview(config)
    assert [each["trained"][:4] for each in examples] == ["blue", "blue", "gree"]
    assert "unnamed" not in examples[0]["text"]
    assert luthier.train(config=config).recipe.lora.rank == 8


@pytest.mark.parametrize(("given", "expected"), [({}, "trai"), ({"split": "test"}, "test")])
def test_a_folder_gives_the_split_asked_for(tiny, given, expected):
    for folder in ("en", "de"):
        Path("corpus", folder).mkdir(parents=True)
        for split in ("train", "test"):
            write_jsonl(f"corpus/{folder}/{split}.jsonl", [{"instruction": folder, "output": split}])
    config = llama_factory({"hf_hub_url": "corpus", "folder": "en"} | given, model_name_or_path=tiny())
    assert [item["trained"][:4] for item in preview(config)] == [expected]


def test_llama_factory_v1_config(tiny):
    Path("project/examples").mkdir(parents=True)
    write_jsonl("project/rows.jsonl", ALPACA_ROWS)
    listing = {"colours": {"path": "rows.jsonl", "source": "local", "converter": "alpaca", "size": 8}}
    Path("project/sets.yaml").write_text(yaml.safe_dump(listing))
    adapter = {"name": "lora", "r": 2, "target_modules": "all"}
    config = v1(model=tiny(), train_dataset="sets.yaml", peft_config=adapter, micro_batch_size=4, num_train_epochs=1)
    run = luthier.train(config=Path(config).rename("project/examples/sft.yaml"), eval_rows=0)
    assert [(step["examples"], step["lr"]) for step in run.events("step")] == [(4, 1e-4)] * 2
    assert (run.recipe.lora.rank, run.recipe.lora.alpha, run.recipe.optimizer.weight_decay) == (2, 16, 0.01)


def test_a_recipe_with_a_stray_key_is_not_taken_for_v1():
    assert "train_dataset: no such setting" in refusal(v1(lora={"rank": 4}))


def test_configs_that_train_nothing_say_so():
    assert "trains nothing" in refusal(write_config(model_name_or_path="owner/model", export_dir="merged"))
    assert "Accelerate" in refusal(write_config(compute_environment="LOCAL_MACHINE"))


@pytest.mark.parametrize("config", [axolotl, llama_factory])
def test_the_lora_plus_ratio_is_converted(config):
    assert load_recipe(config(loraplus_lr_ratio=16, learning_rate=1e-4)).optimizer.lora_plus == 16
