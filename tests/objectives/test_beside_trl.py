"""Losses and updates beside TRL's, wherever the definitions agree."""

import datasets
import pytest
import torch
import trl
from helpers import losses, plain_model
from objectives.test_preferences import PLAIN_STEPS, rows
from tiny import CHATML, make_model, make_tokenizer
from transformers import AutoTokenizer

PAIRS, RATE, STEPS = 6, 0.05, 3


def as_turns(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}


def dpo(**settings):
    return lambda network, start, common, given: trl.DPOTrainer(
        network, start, trl.DPOConfig(**common, **settings), **given
    )


def simpo(network, start, common, given):
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    return CPOTrainer(network, CPOConfig(**common, loss_type="simpo", cpo_alpha=0, beta=2), **given)


CASES = {
    "dpo": ("dpo", {}, dpo()),
    "ipo": ("dpo", {"variant": "ipo", "beta": 0.5}, dpo(loss_type="ipo", beta=0.5)),
    "dpo with a supervised term": (
        "dpo",
        {"supervised": 0.5},
        dpo(loss_type=["sigmoid", "sft"], loss_weights=[1, 0.5]),
    ),
    "simpo": ("simpo", {}, simpo),
}


@pytest.mark.parametrize("case", CASES)
def test_losses_and_weights_equal_trl_s(train, tmp_path, case):
    objective, settings, trainer_of = CASES[case]
    # TRL also scores what a template writes after the end token, and for SimPO it adds a start token.
    template = "{{ bos_token }}" + CHATML.replace("<|im_end|>\n", "<|im_end|>")
    base = make_model(tmp_path / "base", tokenizer=make_tokenizer(template))
    options = {"objective": objective, "method": "full", "batch_size": PAIRS, "lr": RATE, "steps": STEPS}
    run = train(rows(PAIRS), model=base, **options, set={"loss": settings, **PLAIN_STEPS})
    common = {"output_dir": "trl", "per_device_train_batch_size": PAIRS, "max_steps": STEPS, "logging_steps": 1}
    common |= {"learning_rate": RATE, "lr_scheduler_type": "constant", "max_grad_norm": 0, "adam_epsilon": 1.0}
    common |= {
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
    }
    given = {"train_dataset": datasets.Dataset.from_list(list(map(as_turns, rows(PAIRS))))}
    given["processing_class"] = AutoTokenizer.from_pretrained(base)
    trainer = trainer_of(network := plain_model(base), plain_model(base), common, given)
    trainer.train()
    assert losses(run) == pytest.approx([each["loss"] for each in trainer.state.log_history[:STEPS]], abs=1e-4)
    torch.testing.assert_close(plain_model(run.output).state_dict(), network.state_dict(), rtol=0, atol=1e-5)
