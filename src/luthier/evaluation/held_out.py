"""The rows that a run held out, whatever has happened to its data since."""

from collections.abc import Sequence

from luthier.data.corpus.preparing import prepare_corpus
from luthier.data.corpus.saved_examples import load_groups
from luthier.display import Progress, short_path
from luthier.errors import InputError
from luthier.objectives.objective import objective_of
from luthier.recipe.resolved import resolve_data
from luthier.recipe.schema import Recipe
from luthier.recipe.stages import split_stages
from luthier.runs.moves import with_moved_inputs
from luthier.runs.run import Run
from luthier.sequences.group import Group
from luthier.weights.blueprint import Blueprint


def changed_data(stage: Recipe) -> str:
    """The cause to give for data whose fingerprint is not the run's."""
    names = ", ".join(short_path(source.path) for source in (*stage.data.sources, *stage.eval.data))
    misread = "" if stage.data.checks_values else ", or the Luthier that began it misread that data"
    return f"its data ({names}) has changed since the run began{misread}."


def held_out_of(run: Run, blueprint: Blueprint, progress: Progress) -> Sequence[Group]:
    if run.held_out_path.exists():
        return load_groups(run.held_out_path)
    # The first release kept none. They can be drawn again only from the very same data.
    stage = split_stages(with_moved_inputs(run, run.recipe))[-1]
    data = objective_of(stage).reading(resolve_data(stage.data, blueprint.context))
    corpus = prepare_corpus(stage, data, blueprint.vocabulary, progress)
    if corpus.fingerprint != run.required_record["identity"][-1]["data"]:
        cause = f"{changed_data(stage)} A new hold-out would have trained rows in it."
        raise InputError(run.path.name, cause, "Restore the data, or name a file of other rows to score on.")
    return corpus.held_out
