"""The training loop."""

import math
import time

import numpy as np
import psutil
import torch

from luthier.data.feed import Cursor
from luthier.errors import RunError
from luthier.kernels.hardware import keep_freed_memory
from luthier.model.loading import build_model
from luthier.model.probe import choose_fast_paths
from luthier.model.saving import save_model
from luthier.objectives.sft import Supervised
from luthier.results.prompting import Prompting
from luthier.results.samples import answer_samples, spread
from luthier.results.scoring import score_examples
from luthier.runs.run import Run
from luthier.storage import atomic_folder
from luthier.training.plan import Plan
from luthier.training.step import accumulate_gradients
from luthier.training.updates import Updater, learning_rates


def carry_out(plan: Plan, run: Run) -> None:
    recipe, corpus = plan.recipe, plan.corpus
    assert plan.device and recipe.training.batch_size
    keep_freed_memory()
    run.emit("plan", stage=1, stages=1, **plan.describe())
    run.emit("phase", name="Loading the model")
    model, objective = build_model(recipe, plan.blueprint, plan.device), Supervised()
    for notice in choose_fast_paths(model, corpus.longest):
        run.emit("notice", text=notice)
    prompting = Prompting.of(recipe, plan.blueprint.vocabulary, corpus.tally)
    shown = spread(corpus.held_out, recipe.eval.samples)
    before = after = None
    if corpus.held_out:
        run.emit("phase", name="Evaluating before training")
        before = score_examples(model, objective, corpus.held_out).summary()
        run.emit("eval", stage=1, step=0, **before)
    samples = answer_samples(model, prompting, shown)
    updater, rate = Updater(model, recipe.optimizer), learning_rates(recipe.optimizer, plan.steps)
    model.train()
    run.emit("phase", name="Training")
    steps = corpus.feed.steps(recipe.training.batch_size, Cursor())
    for step, (examples, _) in zip(range(1, plan.steps + 1), steps, strict=False):
        start = time.perf_counter()
        torch.manual_seed(int(np.random.SeedSequence([recipe.training.seed, step]).generate_state(1)[0]))
        stats = accumulate_gradients(model, objective, examples, updater.loss_scale)
        while not math.isfinite(norm := updater.gradient_norm()):
            if not updater.lower_loss_scale():
                raise RunError(f"The gradient of step {step} is not finite. Lower --lr.")
            stats = accumulate_gradients(model, objective, examples, updater.loss_scale)
        updater.update(rate(step), norm)
        memory, seconds = psutil.Process().memory_info().rss, time.perf_counter() - start
        run.emit(
            "step", stage=1, step=step, **stats, lr=rate(step), grad_norm=norm, memory_bytes=memory, seconds=seconds
        )
    with atomic_folder(run.output) as folder:
        save_model(model, folder, prompting.stop_tokens)
        prompting.save(folder)
    if corpus.held_out:
        run.emit("phase", name="Evaluating after training")
        after = score_examples(model, objective, corpus.held_out).summary()
        run.emit("eval", stage=1, step=plan.steps, **after)
    later = answer_samples(model, prompting, shown)
    pairs = [
        {"prompt": a.prompt, "expected": a.expected, "before": a.answer, "after": b.answer}
        for a, b in zip(samples, later, strict=True)
    ]
    run.save_result({"status": "done", "steps": plan.steps, "before": before, "after": after, "samples": pairs})
    run.emit("done", steps=plan.steps)
