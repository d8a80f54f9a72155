"""What else a person could do with the same rows: three baselines for labels, and TRL or SetFit for a time."""

import json
import math
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.measuring import Figures
from benchmarks.quality_tasks import Row, Split
from benchmarks.workloads import chat_row, write_rows

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TRL_BATCH, TIMED_STEPS = 8, 10


def _column(rows: list[Row], name: str) -> list[str]:
    return [row[name] for row in rows]


def majority(split: Split) -> list[str]:
    return [Counter(_column(split.trained, "answer")).most_common(1)[0][0]] * len(split.scored)


def tf_idf(split: Split) -> list[str]:
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.svm import LinearSVC

    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    model = make_pipeline(make_union(words, characters), LinearSVC(random_state=0))
    model.fit(_column(split.trained, "prompt"), _column(split.trained, "answer"))
    return list(model.predict(_column(split.scored, "prompt")))


def minilm(split: Split) -> list[str]:
    import torch
    from sklearn.linear_model import LogisticRegression
    from transformers import AutoModel, AutoTokenizer

    tokenizer, network = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER)

    @torch.no_grad()
    def embed(rows: list[Row]) -> Any:
        texts, parts = _column(rows, "prompt"), []
        for start in range(0, len(texts), 32):
            inputs = tokenizer(texts[start : start + 32], padding=True, truncation=True, return_tensors="pt")
            parts.append((network(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1))
        return torch.nn.functional.normalize(torch.cat(parts)).numpy()

    model = LogisticRegression(C=100, max_iter=1000).fit(embed(split.trained), _column(split.trained, "answer"))
    return list(model.predict(embed(split.scored)))


BASELINES = {"majority": majority, "tf-idf": tf_idf, "minilm": minilm}


def train_trl(data: str, model: str, precision: str, lr: float, cpu_seconds: float, out: str) -> Figures:
    """As many steps as fit, with the schedule fitted to them. The steps that find the pace are not counted."""
    rows = [chat_row(each["prompt"], each["answer"]) for each in map(json.loads, Path(data).read_text().splitlines())]
    with tempfile.TemporaryDirectory() as folder:
        file = str(write_rows(rows, Path(folder) / "rows.jsonl"))

        def trainer(steps: int, **settings: Any) -> Any:
            settings |= {"max_steps": steps, "learning_rate": lr, "warmup_steps": steps // 20}
            return peers.trl_trainer(file, model, "lora", TRL_BATCH, 1, precision, TRL_BATCH, folder, **settings)()

        trial = trainer(TIMED_STEPS)
        start_up = time.process_time()
        trial.train()
        paced = time.process_time()
        steps = max(1, math.ceil((cpu_seconds - start_up) * TIMED_STEPS / (paced - start_up)))
        real = trainer(steps)
        real.train()
        real.save_model(out)
    return {"uncounted_seconds": paced - start_up, "steps": steps, "epochs": steps * TRL_BATCH / len(rows)}


def train_setfit(split: str, model: str, precision: str, cpu_seconds: float) -> Figures:
    """Its own defaults, with as many steps on pairs as fit. Its time includes loading, and fitting its head."""
    import torch
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments
    from torch.optim.optimizer import register_optimizer_step_post_hook

    trained, scored = json.loads(Path(split).read_text())
    rows = Dataset.from_dict({"text": _column(trained, "prompt"), "label": _column(trained, "answer")})
    start_up = time.process_time()

    def train(steps: int, folder: str) -> tuple[Any, float, float]:
        """The model, and the seconds of its steps and of all else."""
        began, fitted = time.process_time(), SetFitModel.from_pretrained(model)
        settings = TrainingArguments(folder, max_steps=steps, save_strategy="no", report_to="none")
        trainer, ends = Trainer(model=fitted, args=settings, train_dataset=rows), list[float]()
        hook = register_optimizer_step_post_hook(lambda *_: ends.append(time.process_time()))
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16", cache_enabled=False):
            trainer.train()
        hook.remove()
        stepping = (ends[-1] - ends[0]) * steps / max(1, steps - 1)
        return fitted, stepping, time.process_time() - began - stepping

    with tempfile.TemporaryDirectory() as folder:
        _, stepping, other = train(TIMED_STEPS, folder)
        steps = max(2, int((cpu_seconds - start_up - other) * TIMED_STEPS / stepping))
        fitted, *spent = train(steps, folder)
    answers = fitted.predict(_column(scored, "prompt"))
    score = sum(answer == row["answer"] for answer, row in zip(answers, scored, strict=True)) / len(scored)
    return {"metric": "accuracy", "score": float(score), "steps": steps, "cpu_minutes": (start_up + sum(spent)) / 60}
