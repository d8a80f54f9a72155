"""A search's trials as lines, a table and a plot."""

from itertools import accumulate

from luthier.display import counted, duration
from luthier.runs.history import COLOURS, Curve, line_plot
from luthier.runs.results import Trial, Tuning
from luthier.runs.wording import Table

NAMES = {
    "optimizer.lr": "Learning rate",
    "training.batch_size": "Batch size",
    "training.epochs": "Epochs",
    "training.prompt_noise": "Prompt noise",
}


def trial_line(trial: Trial) -> str:
    settings = ", ".join(f"{NAMES[key].lower()} {value:.3g}" for key, value in trial["settings"].items())
    outcome: str = trial["outcome"]
    if scores := trial.get("scores"):
        outcome = f"validation loss {scores['loss']:.3f}, exact match {scores['exact_match']:.1%}"
    return f"Trial {trial['number']} ({settings}): {outcome}"


def _cells(trial: Trial, tuning: Tuning) -> list[str]:
    if not (scores := trial.get("scores")):
        return ["-"] * (2 if tuning["score"] == "probability" else 1)
    if tuning["score"] == "probability":
        return [f"{scores['score']:.1%}", f"{scores['exact_match']:.1%}"]
    return [f"{scores['loss']:.4f}"]


def trial_table(tuning: Tuning) -> Table:
    rows = []
    for trial in tuning["trials"]:
        number, settings = trial["number"], [f"{trial['settings'][key]:.3g}" for key in tuning["keys"]]
        marks = {"defaults": number == 1, "winner": number == tuning["winner"], trial["outcome"]: "scores" not in trial}
        note = ", ".join(mark for mark, holds in marks.items() if holds)
        rows.append([number, *settings, *_cells(trial, tuning), duration(trial["seconds"]), note])
    scores = ["Score", "Exact"] if tuning["score"] == "probability" else ["Loss"]
    return ["Trial", *(NAMES[key] for key in tuning["keys"]), *scores, "Time", ""], rows


def conclusion(tuning: Tuning) -> str:
    winner = "The defaults were" if tuning["winner"] == 1 else f"Trial {tuning['winner']} was"
    by = "the mean probability of the right answer" if tuning["score"] == "probability" else "the loss"
    plus = ""
    if tuning["lora_plus"] != 1:
        plus = f" The learning rates go with LoRA+ x{tuning['lora_plus']:g}, which --lr turns off."
    return (
        f"{winner} the best of {counted(len(tuning['trials']), 'trial')}, by {by} on {tuning['validation_rows']:,} "
        "validation rows. The output is trained with those settings on all training rows, and its verdict is from "
        f"held-out rows, which had no part in the choice.{plus} To use the settings again, give the run's recipe.yaml "
        "to --config."
    )


def trial_plot(tuning: Tuning) -> str:
    finished = [trial for trial in tuning["trials"] if "scores" in trial]
    is_loss = tuning["score"] == "loss"
    numbers = [trial["number"] for trial in finished]
    values = [trial["scores"]["loss"] if is_loss else 100 * trial["scores"]["score"] for trial in finished]
    best = accumulate(values, min if is_loss else max)
    curves = [
        Curve("best so far", list(zip(numbers, best, strict=True)), COLOURS[0]),
        Curve("finished trials", list(zip(numbers, values, strict=True)), COLOURS[1], marked=True, joined=False),
    ]
    return line_plot(curves, "Validation loss" if is_loss else "Validation score in %", "trial", from_zero=False)
