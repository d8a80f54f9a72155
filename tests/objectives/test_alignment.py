"""A teacher with another tokenizer."""

import pytest
import torch
from helpers import assert_same_weights, chat, losses, plain_model
from objectives.test_preferences import PLAIN_STEPS
from tiny import CHATML, make_model, make_tokenizer
from transformers import AutoTokenizer

from luthier.objectives import distillation
from luthier.objectives.distillation import loss

OTHER_WORDS = "bluegreen bluegreen bluegreen redder redder s ky se a quite other words"
NEVER_IN_TEXT = "ÿ"
"""The byte 255."""
ANSWERS = ["blue sky", "bluegreen sea", "redder, naïve", "the answer is yes"]
ROWS = [chat(f"what is {number}", answer) for number, answer in enumerate(ANSWERS)]


@pytest.mark.parametrize("kind", ["forward", "reverse", "js"])
def test_with_equal_tokenizers_it_is_the_usual_loss(train, tmp_path, monkeypatch, kind):
    rows = [*ROWS, chat("what", "red", "and", "blue", system="Colour")]
    options = {"teacher": make_model(tmp_path / "teacher", seed=7), "temperature": 2, "method": "full", "lr": 0.05}
    options |= {"batch_size": 5, "set": {"teacher.divergence": kind, **PLAIN_STEPS}}
    usual, spellings = train(rows, **options), loss.spellings
    monkeypatch.setattr(distillation, "first_difference", lambda *_: "They differ.")
    # A random teacher gives its control tokens as much probability as any, so here they spell their ids.
    monkeypatch.setattr(loss, "spellings", lambda *a: [x or b"\xfe%d" % at for at, x in enumerate(spellings(*a))])
    aligned = train(rows, **options)
    assert "100% of the trained tokens line up" in aligned.events("plan")[0]["teacher"]
    assert losses(aligned) == pytest.approx(losses(usual), rel=1e-4)
    assert_same_weights(aligned.output, usual.output, 1e-5)


def read(folder, answer, question):
    """The answer's tokens with their spellings, and the probabilities before each."""
    tokenizer, turns = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    tokens = [*tokenizer.encode(answer), tokenizer.eos_token_id]
    chances = plain_model(folder)(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].softmax(-1).detach()
    names = {token: name for name, token in tokenizer.get_vocab().items() if token > 2 and name != NEVER_IN_TEXT}
    names[3] = "\0"
    return tokens, names, chances


@pytest.mark.parametrize("pack_tokens", [1, 500])
def test_the_loss_follows_the_rule_worked_out_on_spellings(train, tiny, tmp_path, pack_tokens):
    tokenizer = make_tokenizer(CHATML.replace("<|im_start|>", "<s>"), words=OTHER_WORDS)
    teacher, total, kinds = make_model(tmp_path / "teacher", seed=7, tokenizer=tokenizer), [], set()
    for number, answer in enumerate(ANSWERS):
        (ours, names, q), (theirs, other_names, p) = (read(x, answer, f"what is {number}") for x in (tiny(), teacher))
        starts = [len("".join(other_names[token] for token in theirs[:end])) for end in range(len(theirs))]

        def mapped(name, names=names):
            return max((each for each in names if name.startswith(names[each])), key=lambda each: len(names[each]))

        for at, token in enumerate(ours):
            start, cross_entropy = len("".join(names[each] for each in ours[:at])), -q[at, token].log()
            covered = [row for row, edge in enumerate(starts) if start <= edge < start + len(names[token])]
            kinds.add(min(2, len(covered)) if start in starts else 0)
            if start not in starts:
                total.append(cross_entropy)
                continue
            target = torch.zeros(320)
            for other, name in other_names.items():
                target[mapped(name)] += p[covered[0], other]
            path = torch.stack([p[row, theirs[row]] for row in covered]).prod()
            target[mapped(other_names[theirs[covered[0]]])] -= path
            target[token] += path
            target /= target.sum()
            total.append(0.7 * (torch.xlogy(target, target) - target * q[at].log()).sum() + 0.3 * cross_entropy)
    run = train(ROWS, teacher=teacher, alpha=0.7, steps=1, set={"runtime.pack_tokens": pack_tokens})
    assert kinds == {0, 1, 2}, "tokens inside, at and across the teacher's must all occur"
    assert losses(run) == pytest.approx([sum(total).item() / len(total)], rel=1e-4)


def test_plain_text_and_own_answers_can_be_lined_up_too(train, tmp_path):
    teacher = make_model(tmp_path / "teacher", seed=7, tokenizer=make_tokenizer(words=OTHER_WORDS))
    options = {"teacher": teacher, "steps": 15, "lr": 0.02}
    for run in (
        train([{"text": f"the sky is blue, {n} ☃"} for n in range(9)], alpha=1, **options),
        train(on_policy=True, max_new_tokens=6, **options),
    ):
        steps = run.events("step")
        assert steps[-1]["kl"] < 0.8 * steps[0]["kl"]
