"""`luthier eval` on a GGUF file. llama.cpp gives answers but no loss, so only the task is scored."""

from pathlib import Path

from transformers import AutoTokenizer

from luthier.data.chat.vocabulary import Vocabulary
from luthier.data.corpus.preparing import read_held_out, with_sources
from luthier.display import Progress, short_path
from luthier.errors import InputError, first_line, require
from luthier.evaluation import llama_cpp
from luthier.evaluation.assessing import Assessor
from luthier.evaluation.evaluating import Wishes
from luthier.evaluation.exam import set_exam
from luthier.generation.prompting import Prompting
from luthier.recipe.resolved import resolve_data
from luthier.recipe.schema import Data
from luthier.sequences.group import examples_of


def _vocabulary(file: Path) -> Vocabulary:
    require("gguf", "Reading a GGUF file", "gguf")
    try:
        tokenizer = AutoTokenizer.from_pretrained(file.parent, gguf_file=file.name)
    except Exception as error:  # The file format and each tokenizer class raise their own.
        raise InputError(short_path(file), f"its tokenizer cannot be read ({first_line(error)}).") from None
    return Vocabulary(tokenizer, len(tokenizer))


def evaluate_gguf(file: Path, data: Data, wishes: Wishes, progress: Progress) -> dict[str, object]:
    llama_cpp.require_installed(str(file))
    if not data.sources:
        raise InputError(short_path(file), "has no held-out rows of its own.", "Name a data file after it.")
    if wishes.generation and (wishes.generation.pattern or wishes.generation.save):
        raise InputError(short_path(file), "takes neither --extract nor --save.", "Use --metric, or evaluate its run.")
    metric, vocabulary = wishes.chosen_metric(), _vocabulary(file)
    groups = read_held_out(with_sources(resolve_data(data, None), data.sources, data.split), vocabulary, progress)
    if any(name in ("text", "tokens", "pairs") for name, _ in groups.stores.tally.shapes):
        raise InputError(short_path(file), "can be scored only on prompts with answers.", "Evaluate its run instead.")
    prompting = Prompting.for_chat(vocabulary)
    exam = set_exam(examples_of(groups), [], prompting, vocabulary, wishes.extent)
    with llama_cpp.serving(file, exam.questions) as server:
        sitting = llama_cpp.answers(server, exam.questions, vocabulary.decode, prompting.stop_tokens, progress)
    names = ", ".join(Path(source.path).name for source in data.sources)
    facts = {"examples": exam.examples, "data": names, "warnings": groups.stores.tally.messages()}
    return {**facts, **Assessor(exam, metric).assess(None, sitting)}
