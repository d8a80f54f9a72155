"""When a run gets an encoder, which one, and how much of it is tuned for how long."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import torch

from luthier import migrations
from luthier.data.chat.vocabulary import TextBytes
from luthier.data.corpus.encoding import NeedsLanguageModel, message_and_answer
from luthier.data.corpus.parsing import Reading, parse
from luthier.data.corpus.preparing import Corpus, Lineage
from luthier.data.corpus.split import FEWEST_PROMPTS, deal_folds
from luthier.data.corpus.store import for_source, with_sources
from luthier.data.rows import Tally, TrainedColumns
from luthier.data.shapes import names
from luthier.data.sources.files import find_files
from luthier.display import Progress, counted, gigabytes
from luthier.errors import InputError
from luthier.evaluation.answering import text_rows
from luthier.evaluation.embeddings import LARGE, SMALL, is_english
from luthier.evaluation.eval_set import evenly
from luthier.hardware.devices import DTYPES, find_device, memory_limit
from luthier.kernels.cpu.library import build_name
from luthier.model.encoder import WindowCutter
from luthier.model.memory import LIBRARY_BYTES
from luthier.recipe import keys
from luthier.recipe.options import FLAGS
from luthier.recipe.resolved import ResolvedRecipe, ResolvedRuntime, resolve_data
from luthier.recipe.schema import DEFAULT_MODEL, BaseModelSpec, Lora, Recipe
from luthier.recipe.stages import NOISE
from luthier.runs.plans import DataSummary, HardwareSummary, Preview, PreviewSpan
from luthier.sequences.rows import Group
from luthier.tasks.labels import LONGEST_LABEL, MOST_LABELS, Labels
from luthier.tasks.linear import TextFeatures
from luthier.tasks.regression import Regression
from luthier.tasks.task import Task
from luthier.training.unlabelled import lineage_of_teacher, whole_corpus, with_answers, with_writing_teacher
from luthier.weights.loading import build_skeleton, decoder_blocks
from luthier.weights.model_spec import ModelSpec

LANGUAGE_MODEL_KEYS = (
    *(
        "objective",
        "stages",
        "loss",
        "rewards",
        "episodes",
        "quantization",
        "model.add_tokens",
        "model.vocab_size",
        "data.system",
    ),
    *("data.template", "data.train_on", "data.overlong", "data.stream", "training.neftune_alpha", NOISE),
    *("training.replay", "runtime.shard", "runtime.compile", "runtime.device_map", "runtime.activation_checkpointing"),
)
"""An encoder can have no other value for these than the default, or none."""


def language_model_settings(recipe: Recipe) -> Iterator[str]:
    """What a recipe asks for that only a language model has."""
    usual, teacher = Recipe(), recipe.teacher
    for key in LANGUAGE_MODEL_KEYS:
        if any(keys.values(recipe, key)) and keys.values(recipe, key) != keys.values(usual, key):
            yield FLAGS.get(key, key)
    others = {
        "--method qlora": recipe.method == "qlora",
        "LoRA": recipe.lora not in (Lora(), Lora(alpha=2 * Lora().rank)) or recipe.optimizer.lora_plus not in (None, 1),
        "GaLore": "galore" in recipe.optimizer.name,
        "--precision int8": recipe.runtime.precision == "int8" and not recipe.encoder.frozen_top,
        "learning a teacher's probabilities": teacher and (teacher.scores or teacher.on_policy),
        NOISE: NOISE in recipe.search,
    }
    yield from (name for name, holds in others.items() if holds)


def require_an_encoder_can(recipe: Recipe, corpus: Corpus | None = None) -> None:
    fix = f"name a language model, such as --model {DEFAULT_MODEL}"
    for setting in language_model_settings(recipe):
        cause = f"{recipe.model.name} is an encoder, and {setting} is for language models."
        raise NeedsLanguageModel(cause=cause, fix=f"Leave it out, or {fix}", key="model.name")
    if corpus and not (corpus.task.suits_an_encoder and len(corpus.task.names) <= MOST_LABELS):
        cause = f"is an encoder, which learns up to {MOST_LABELS:,} labels or tags, or a number. The task here is"
        advice = f"If the answers are one of those, say which with --task. Otherwise {fix}"
        raise NeedsLanguageModel(recipe.model.name, f"{cause} {corpus.task.description}.", advice, key="model.name")


BYTES_PER_TOKEN = 4.3
FIRST_PASS_TOKENS = 200_000
"""The most that are read before the first step: to start the head, and to keep what the frozen layers make of them."""


def rough_tokens(corpus: Corpus) -> float:
    """Of all rows. It needs no tokenizer, since it helps to choose one."""
    index = corpus.table.index
    return float((index["length"] - index["trained"]).sum() / BYTES_PER_TOKEN + 2 * len(index))


CORE_RATES = {"avx512_bf16": 250e9, "avx512_vnni": 150e9, "avx512": 120e9}
OTHER_CORE_RATE, DEVICE_RATES = 70e9, {"cuda": 10e12, "mps": 1e12}
"""FLOP/s by the kind of processor. Timing it would make the same command choose otherwise on a busy day."""
INT8_GAINS = {"avx512_bf16": 1.4, "avx512_vnni": 2.2}
"""How many times as fast a frozen layer is in int8."""
FEWEST_SECONDS, MOST_SECONDS, ROWS_A_SECOND = 60, 180, 6
"""Without `--minutes`, the seconds of one core that a file is given."""
MORE_FOR_DEPTH, SHARE_FOR_STEPS, OTHER_SECONDS = 1.5, 0.8, 20


def _rate(device: torch.device) -> float:
    return DEVICE_RATES.get(device.type) or CORE_RATES.get(build_name() or "", OTHER_CORE_RATE)


def rate_of_machine(device: torch.device) -> float:
    return _rate(device) * (torch.get_num_threads() ** 0.8 if device.type == "cpu" else 1)


def _compares_texts(corpus: Corpus) -> bool:
    """Whether a row has several texts, and not just one with its heading."""
    return sum(names.plain_name(each) not in names.HEADINGS for each in corpus.tally.columns.prompts) > 1


def _labels_one_text(corpus: Corpus) -> bool:
    return isinstance(corpus.task, Labels) and not _compares_texts(corpus)


def _affordable_flops(recipe: Recipe, corpus: Corpus) -> float:
    device, rows = find_device(recipe.runtime.device), len(corpus.table.index)
    if recipe.minutes:
        return (
            rate_of_machine(device)
            * (SHARE_FOR_STEPS * 60 * recipe.minutes - OTHER_SECONDS)
            / (4 if recipe.search else 1)
        )
    fewest = FEWEST_SECONDS * (1 if isinstance(corpus.task, Labels) else MORE_FOR_DEPTH)
    seconds = float(np.clip(rows / ROWS_A_SECOND, fewest, MOST_SECONDS))
    return _rate(device) * seconds * (MORE_FOR_DEPTH if _compares_texts(corpus) else 1)


class Size(NamedTuple):
    layers: int
    width: int


class Effort(NamedTuple):
    layers: int
    epochs: float
    folds: int
    frozen_top: int = 0


LARGE_SIZE, UPDATE_TOKENS = Size(12, 768), 100
"""An update costs as much as training on that many tokens."""
EFFORTS = ((2 / 3, 3), (1 / 2, 3), (1 / 3, 3), (1 / 4, 3), (1 / 6, 3), (1 / 6, 2))
PAIR_EFFORTS = ((2 / 3, 3), (1 / 2, 3), (1 / 2, 2))
FOLDED_EFFORTS, FEWEST_FOLDED_EPOCHS = (*PAIR_EFFORTS, (1 / 2, 1.5), (1 / 2, 1)), 3
NARROW_EFFORTS = ((1, 5), (1, 3), (1, 2), (1, 1))
"""The share of layers to tune and the epochs, the best first.

A narrow model needs all of its layers. A sentence encoder has never compared two texts, and needs half to learn that.
Tags and numbers lose too much with fewer for the time to go to cross-validation instead.
"""
LARGEST, LARGEST_SIZE, LARGEST_BYTES = "mixedbread-ai/mxbai-embed-large-v1", Size(24, 1024), 6e9
LARGEST_DEPTHS, SHALLOW_DEPTHS = ((8, 0), (2, 6)), ((2, 3), (2, 0))
"""The tuned layers and the frozen ones above them, for labels. It gives up some depth to be cross-validated.

How deep the tuned layers lie counts for more than their number, and a frozen layer takes much less time.
"""
NARROW, LEEWAY = 512, 1.35
LEEWAY_FOR_RARE_LABELS = 3
"""For cross-validation, since the rows that a small file can hold out have next to none of such a label."""
FOLDS, FEWEST_FOLDS, MOST_EPOCHS = 5, 3, 10
SMALL_FILE, MEDIUM_FILE = 1024, 8192
"""In rows. A small file is cross-validated, and a medium one if its minutes allow that beside enough training."""


def _batch_size(recipe: Recipe, rows: int) -> int:
    return recipe.training.batch_size or (32 if rows >= 1000 else 16 if rows >= 128 else 8)


def _int8_gain(recipe: Recipe) -> float:
    runtime = recipe.runtime
    may_use_it = runtime.precision in ("auto", "int8") and find_device(runtime.device).type == "cpu"
    return INT8_GAINS.get(build_name() or "", 1) if may_use_it else 1


def _flops(recipe: Recipe, corpus: Corpus, size: Size, effort: Effort) -> float:
    rows, tokens, weights = len(corpus.table.index), rough_tokens(corpus), 12 * size.width**2
    batch_size = _batch_size(recipe, rows)
    steps = recipe.training.steps or effort.epochs * (rows if effort.folds else corpus.per_epoch or rows) / batch_size
    step_tokens = batch_size * tokens / rows
    frozen = 0 if tokens <= FIRST_PASS_TOKENS else 2 * (size.layers - effort.layers - effort.frozen_top) * step_tokens
    top = 4 * effort.frozen_top * step_tokens / _int8_gain(recipe)
    step = weights * (6 * effort.layers * (step_tokens + UPDATE_TOKENS) + frozen + top)
    scoring = 4 * weights * effort.frozen_top * tokens if effort.folds else 0  # Of every row, before and after.
    return 2 * weights * size.layers * min(tokens, FIRST_PASS_TOKENS) + max(1, effort.folds) * steps * step + scoring


def _against_folds(recipe: Recipe, corpus: Corpus, has_parent: bool) -> str | None:
    settings = recipe.eval
    obstacles = {
        "--start-from": has_parent,
        "--eval-data": settings.data,
        "--eval-rows": settings.rows is not None,
        "--eval-every": settings.every,
        "--teacher": recipe.teacher,
        "a search": recipe.search,
        "sources that are mixed by weight": recipe.data.mixed,
        f"fewer than {FEWEST_PROMPTS} different texts": len(np.unique(corpus.table.index["key"])) < FEWEST_PROMPTS,
    }
    return next((name for name, holds in obstacles.items() if holds), None)


def _efforts(recipe: Recipe, corpus: Corpus, size: Size, has_parent: bool) -> list[Effort]:
    """Those that the recipe leaves open, the best first."""
    rows, folds = len(corpus.table.index), [recipe.eval.folds or 0]
    if obstacle := _against_folds(recipe, corpus, has_parent):
        if recipe.eval.folds:
            raise InputError("eval.folds", f"does not go with {obstacle}.", "Leave it out.", key="eval.folds")
    elif recipe.eval.folds is None and rows < (MEDIUM_FILE if recipe.minutes else SMALL_FILE):
        folds = [FOLDS, 0] if rows < SMALL_FILE else [FOLDS, FEWEST_FOLDS, 0]
    # A head for labels starts at their rows' means. The others have all to learn.
    wanted_steps = 20 if isinstance(corpus.task, Labels) else 50
    passes = float(np.clip(wanted_steps / math.ceil(rows / _batch_size(recipe, rows)), 1, MOST_EPOCHS / 3))

    def effort(layers: int, epochs: int, count: int, frozen_top: int = 0) -> Effort:
        given = recipe.encoder
        frozen_top = (given.frozen_top or 0) if given.layers or given.frozen_top is not None else frozen_top
        layers = given.layers or min(layers, size.layers - frozen_top)
        return Effort(layers, recipe.training.epochs or min(MOST_EPOCHS, epochs), count, frozen_top)

    if recipe.model.name == LARGEST and _labels_one_text(corpus):
        # Depth makes a better model, and more folds only a surer verdict.
        choices = [(depth, count) for depth in (*LARGEST_DEPTHS, *SHALLOW_DEPTHS) for count in folds if count]
        choices += [(depth, 0) for depth in LARGEST_DEPTHS if 0 in folds]
        return [effort(layers, round(3 * passes), count, top) for (layers, top), count in choices]

    def with_folds(count: int) -> Iterator[Effort]:
        efforts: Sequence[tuple[float, float]] = PAIR_EFFORTS if _compares_texts(corpus) else EFFORTS
        fewest, is_optional = 1, bool(count) and len(folds) > 1 and rows >= SMALL_FILE
        if size.width < NARROW:
            efforts = NARROW_EFFORTS
        elif count and not _labels_one_text(corpus):
            efforts, fewest = FOLDED_EFFORTS, FEWEST_FOLDED_EPOCHS
        for share, epochs in efforts:
            if not is_optional or (share >= 1 / 3 and epochs >= 3):
                yield effort(max(1, round(share * size.layers)), max(fewest, round(passes * epochs)), count)

    return [each for count in folds for each in with_folds(count)]


def _best_affordable(recipe: Recipe, corpus: Corpus, size: Size, has_parent: bool = False) -> Effort | None:
    efforts, most = _efforts(recipe, corpus, size, has_parent), _affordable_flops(recipe, corpus)
    least = {each.folds: each for each in efforts}

    def leeway(effort: Effort) -> float:
        if recipe.minutes or effort != least[effort.folds]:
            return 1
        needs_folds = isinstance(corpus.task, Labels) and corpus.task.has_rare_label
        return LEEWAY_FOR_RARE_LABELS if effort.folds and needs_folds else LEEWAY

    return next((each for each in efforts if _flops(recipe, corpus, size, each) <= most * leeway(each)), None)


OPTIONS_IN_TEXT = re.compile(r"(?<!\w)\(?([Aa1])[).:] .*(?<!\w)\(?[Bb2][).:] ", re.DOTALL)
ROWS_LOOKED_AT, LONGEST_AUTOMATIC_WINDOW = 100, 512
TABLE_SHAPES = ("prompt-answer", "alpaca")


def _pick_an_option(rows: Sequence[tuple[str, str]], columns: TrainedColumns) -> bool:
    """Whether these texts and answers are questions with options. `text_a` and `text_b` alone may be a pair."""
    if len(columns.labels) == len(columns.prompts) == 2:
        picks = {"a", "b", *map(str.casefold, columns.prompts)}
        return all(answer.casefold() in picks for _, answer in rows)
    lettered = sum(len(answer) <= 3 and bool(OPTIONS_IN_TEXT.search(text)) for text, answer in rows)
    return bool(columns.labels) or 2 * lettered > len(rows)


def _may_be_plain_rows(recipe: Recipe) -> bool:
    """From the first rows alone, so that most data for a language model is not read twice."""
    data = resolve_data(recipe.data, None)
    data, tally = with_sources(data, data.sources, data.split), Tally()
    for source in data.sources[:1]:
        reading = Reading.to_train(for_source(data, source, data.limit), TextBytes())
        rows = list(islice(parse(find_files(source, tally), reading, tally), ROWS_LOOKED_AT))
        pairs = [message_and_answer(sample) for row in rows for sample in row.samples]
        if not all(pairs) or any(len(each[1]) > LONGEST_LABEL and not tally.has_tags for each in filter(None, pairs)):
            return False
        options = [each for each in tally.columns.prompts if names.has_word(each, names.OPTION_WORDS)]
        if options or tally.columns.extras or _pick_an_option(list(filter(None, pairs)), tally.columns):
            return False
    return all(name in TABLE_SHAPES for name, _ in tally.shapes)


def _leaves_the_model_open(recipe: Recipe) -> bool:
    is_named = "name" in recipe.model.model_fields_set or recipe.model != BaseModelSpec()
    return not is_named and migrations.defaults_to_encoders(recipe.defaults)


def _against_an_encoder(recipe: Recipe) -> str | None:
    """The first setting from which a language model is taken to be wanted."""
    signs = {
        "--method": "method" in recipe.model_fields_set,
        **{FLAGS.get(f"lora.{key}", f"lora.{key}"): True for key in sorted(recipe.lora.model_fields_set)},
        "its export": any(each.to in ("gguf", "adapter", "merged") or each.merge for each in recipe.export),
        "--max-length": (recipe.data.max_length or 0) > LONGEST_AUTOMATIC_WINDOW,
    }
    given = (name for name, holds in signs.items() if holds)
    return next(chain(given, language_model_settings(with_writing_teacher(recipe))), None)


def why_no_encoder(recipe: Recipe, corpus: Corpus) -> str | None:
    """If only a setting has kept this table from getting one."""
    is_a_table = all(name in TABLE_SHAPES for name, _ in corpus.tally.shapes) and not corpus.tally.pictures
    if is_a_table and corpus.task.suits_an_encoder and _leaves_the_model_open(recipe):
        return _against_an_encoder(recipe)
    return None


def _naming(recipe: Recipe, model: str) -> Recipe:
    return recipe.replace(model=recipe.model.replace(name=model))


def _largest_fits(recipe: Recipe, corpus: Corpus, of_large: Effort) -> bool:
    """It must not cost the run its cross-validation, by which every row is trained."""
    runtime = recipe.runtime
    if not recipe.minutes or memory_limit(runtime, find_device(runtime.device), runtime.devices) < LARGEST_BYTES:
        return False
    effort = _best_affordable(_naming(recipe, LARGEST), corpus, LARGEST_SIZE)
    return effort is not None and (effort.folds > 0 or of_large.folds == 0)


def _best_encoder(recipe: Recipe, corpus: Corpus) -> tuple[str, str]:
    """Its name, and why it is that one."""
    english = is_english([row.text for row in text_rows(evenly(corpus.in_file_order, 2 * ROWS_LOOKED_AT))])
    time = counted(recipe.minutes, "minute") if recipe.minutes else "a few minutes"
    said = f"an encoder suits the task; this one is for {'English' if english else 'many languages'}, and is"
    if (effort := _best_affordable(recipe, corpus, LARGE_SIZE)) is None:
        return SMALL[english], f"{said} the smallest, since a larger one would not read these rows in {time}"
    # On tags and scores the largest gains nothing, and a student is meant to be small.
    has_a_larger = english and _labels_one_text(corpus) and not recipe.teacher
    if has_a_larger and _largest_fits(recipe, corpus, effort):
        return LARGEST, f"{said} the largest of three, which fits into {time}"
    more = "; more --minutes may allow a larger one" if has_a_larger else ""
    return LARGE[english], f"{said} the best that fits into {time}{more}"


def with_chosen_model(recipe: Recipe, progress: Progress) -> tuple[Recipe, str | None]:
    """The recipe with an encoder named, and why that one, if it names no model and its task suits one."""
    corpus = None
    with suppress(InputError):  # The plan for a language model meets the same error, or has no such trouble.
        if _leaves_the_model_open(recipe) and not _against_an_encoder(recipe) and _may_be_plain_rows(recipe):
            asked, data = with_writing_teacher(recipe), resolve_data(recipe.data, None)
            asked, _ = with_answers(asked, data, TextBytes(), progress, asks=False)
            found = whole_corpus(asked, data, TextBytes(), progress, lineage_of_teacher(asked, Lineage()))
            require_an_encoder_can(asked, found)
            corpus = found
    if corpus is None:
        return recipe, None
    name, reason = _best_encoder(recipe, corpus)
    return _naming(recipe, name), reason


WARM_UP, LABEL_LR, OTHER_LR = 0.1, 1e-4, 2e-4


def _size(model_spec: ModelSpec) -> Size:
    return Size(len(model_spec.layers), model_spec.width)


def with_encoder_defaults(
    recipe: Recipe, corpus: Corpus, model_spec: ModelSpec, notices: list[str], *, has_parent: bool
) -> tuple[Recipe, Corpus]:
    require_an_encoder_can(recipe, corpus)
    size, rows, task = _size(model_spec), len(corpus.table.index), corpus.task
    if (recipe.encoder.layers or 0) > size.layers:
        raise InputError(
            "encoder.layers", f"is more than the model's {size.layers}.", "Lower it.", key="encoder.layers"
        )
    if (recipe.encoder.frozen_top or 0) > (room := size.layers - (recipe.encoder.layers or 1)):
        raise InputError("encoder.frozen_top", f"can be at most {room} here.", "Lower it.", key="encoder.frozen_top")
    if recipe.method == "lora" and "method" in recipe.model_fields_set:
        notices.append("--method lora has no effect, since an encoder's own weights are tuned.")
    if isinstance(task, Regression) and (others := round(corpus.answers.share(lambda x: not task.is_valid(x)) * rows)):
        notices.append(f"Nothing is learnt from {counted(others, 'row')} whose answer is no number.")
    if recipe.eval.data and task.names and corpus.held_out:
        scored = {label for row in text_rows(corpus.held_out) for label in task.labels_in(row.answer)}
        if scored and scored.isdisjoint(task.names):
            cause = f"has none of the training labels. It has {min(scored)!r:.50}, and they are {task.names[0]!r:.50}"
            raise InputError("--eval-data", f"{cause} and so on.", "Spell them alike in both files.", key="eval.data")
    effort = _best_affordable(recipe, corpus, size, has_parent) or _efforts(recipe, corpus, size, has_parent)[-1]
    # The rates were found for four layers of the larger default. More or wider ones move the embedding further.
    lr = (LABEL_LR if isinstance(task, Labels) else OTHER_LR) * min(1, math.sqrt(4 / effort.layers) * 768 / size.width)
    optimizer, training = recipe.optimizer, recipe.training
    warmup = WARM_UP if optimizer.warmup is None and optimizer.schedule != "constant" else optimizer.warmup
    recipe = recipe.replace(
        method="full",
        encoder=recipe.encoder.replace(layers=effort.layers, frozen_top=effort.frozen_top or None),
        eval=recipe.eval.replace(folds=effort.folds),
        training=training.replace(batch_size=_batch_size(recipe, rows), epochs=effort.epochs, prompt_noise=0.0),
        optimizer=optimizer.replace(lr=float(f"{lr:.2g}") if optimizer.lr is None else optimizer.lr, warmup=warmup),
    )
    corpus.task = replace(task, is_closed=True) if isinstance(task, Labels) else task  # It can give no other label.
    return recipe, corpus.cross_validated() if effort.folds else corpus


def folds_of(recipe: Recipe, task: Task, groups: Sequence[Group]) -> list[int]:
    """Near duplicates share a fold. Those that are much of a label, or of all rows, are the task's own wording."""
    assert recipe.eval.folds
    rows, keys = text_rows(groups), [group.key for group in groups]
    texts, answers = [row.text for row in rows], [row.answer for row in rows]
    families, rows_with, first_of = defaultdict(list), Counter(answers), dict[int, int]()
    for at, family in enumerate(TextFeatures(texts, texts).families().tolist()):
        families[family].append(at)
    for places in families.values():
        of_its_label = min(rows_with[answers[at]] for at in places) if isinstance(task, Labels) else math.inf
        if len(places) <= min(of_its_label / 3, len(rows) / recipe.eval.folds / 2):
            first_of |= dict.fromkeys((keys[at] for at in places), min(keys[at] for at in places))
    return deal_folds([first_of.get(key, key) for key in keys], answers, recipe.eval.folds)


def encoder_seconds(recipe: ResolvedRecipe, corpus: Corpus, model_spec: ModelSpec) -> float:
    settings = recipe.encoder
    effort = Effort(settings.layers or 1, recipe.training.epochs or 1, recipe.eval.folds or 0, settings.frozen_top or 0)
    flops = _flops(recipe, corpus, _size(model_spec), effort)
    return OTHER_SECONDS + flops / rate_of_machine(find_device(recipe.runtime.device))


def as_an_encoder_reads(
    summary: DataSummary, recipe: ResolvedRecipe, corpus: Corpus, model_spec: ModelSpec
) -> DataSummary:
    """The summary in the encoder's own tokens, and not in the bytes that its rows are kept as."""
    windows_of, tokenizer = WindowCutter(model_spec, recipe.data.max_length), model_spec.vocabulary.tokenizer
    share = min(1.0, 2 * FIRST_PASS_TOKENS / rough_tokens(corpus))
    some = evenly(corpus.in_file_order, max(1, int(share * len(corpus.in_file_order))))
    texts = windows_of([row.text for row in text_rows(some)])
    lengths, scale = [sum(map(len, each)) for each in texts], len(corpus.in_file_order) / len(texts)
    shortest, median, high, longest = np.percentile(lengths, [0, 50, 95, 100], method="nearest").tolist()
    warnings, about = list(summary["warnings"]), "About " if scale > 1 else ""
    if long_ones := round(scale * sum(len(each) > 1 for each in texts)):
        how = f"Each is read whole, in windows of up to {recipe.data.max_length:,} tokens"
        warnings.append(f"{about}{counted(long_ones, 'text')} would not fit the encoder at once. {how}.")
    unknown = sum(window.count(tokenizer.unk_token_id) for each in texts for window in each) / sum(lengths)
    if unknown > 0.02:
        warnings.append(f"This encoder has no token for {unknown:.0%} of the text. Another --model may do better.")

    def shown(preview: Preview) -> Preview:
        answer = preview["trained"]
        windows = windows_of([preview["text"].removesuffix(answer)])[0]
        text, tokens = "\n".join(map(tokenizer.decode, windows)) + " → ", [x for each in windows for x in each]
        spans: list[PreviewSpan] = [{"text": text, "trained": False}, {"text": answer, "trained": True}]
        return {**preview, "tokens": tokens, "weights": [0] * len(tokens), "text": text + answer, "spans": spans}

    return {
        **summary,
        "tokens": round(scale * sum(lengths)),
        "trained_tokens": 0,
        "lengths": {"min": shortest, "median": median, "p95": high, "max": longest},
        "held_out": 0 if recipe.eval.folds else summary["held_out"],
        "prefix_saving": 0.0,
        "warnings": warnings,
        "preview": list(map(shown, summary["preview"])),
    }


PACK_TOKENS = {"cpu": 2048, "mps": 4096, "cuda": 8192}
KEPT_PER_WIDTH = 20
"""The numbers that a tuned layer keeps for each token, as a multiple of its width."""


def encoder_memory(
    recipe: ResolvedRecipe, runtime: ResolvedRuntime, model_spec: ModelSpec, device: torch.device, limit: float
) -> HardwareSummary:
    """Its parameters and memory, with packs as large as fit."""
    skeleton, layers = build_skeleton(model_spec), recipe.encoder.layers or 1
    weights = sum(each.numel() for each in skeleton.parameters())
    tuned = sum(
        each.numel() for block in decoder_blocks(skeleton)[-layers:] for each in block.parameters() if each.ndim > 1
    )
    token_bytes = model_spec.width * DTYPES[runtime.floats].itemsize
    copies = 5 if recipe.eval.folds else 3  # A gradient and AdamW's state; for folds, the first and last weights too.
    fixed = 1.5 * LIBRARY_BYTES[device.type] + 4 * (weights + copies * tuned) + FIRST_PASS_TOKENS * token_bytes
    per_token = KEPT_PER_WIDTH * (layers + (recipe.encoder.frozen_top or 0) + 1) * token_bytes
    tokens = recipe.runtime.pack_tokens or min(PACK_TOKENS[device.type], int((limit - fixed) / per_token))
    if (need := fixed + per_token * max(tokens, recipe.data.max_length)) > limit:
        cause = f"This run needs about {gigabytes(need)} on {device.type}, and there are {gigabytes(limit)} to use."
        raise InputError(cause=cause, fix="Try a smaller --model or fewer encoder.layers, or set runtime.memory_gb.")
    return {
        "trainable_parameters": tuned,
        "parameters": weights,
        "memory_estimate_bytes": int(need),
        "pack_tokens": tokens,
    }
