"""Uploading to the Hugging Face Hub, in one commit, with a model card."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HfHubHTTPError

from luthier.errors import InputError, RunError, first_line
from luthier.exports.checking import with_answers_checked
from luthier.exports.encoders import export_encoder
from luthier.exports.merged import export_adapter, export_merged
from luthier.generation.target import Target
from luthier.migrations import verdict_findings
from luthier.recipe.addresses import remote_model
from luthier.recipe.schema import Export
from luthier.recipe.stages import split_stages
from luthier.runs.results import ExportReport
from luthier.runs.verdict_wording import HEADLINES, detail_lines, task_table
from luthier.runs.wording import METHODS, objective_title, score_lines
from luthier.storage import read_json, write_json
from luthier.weights.origin import ADAPTER_CONFIG

PATH_KEYS = ("base_model_name_or_path", "_name_or_path", "name_or_path", "tokenizer_file", "vocab_file", "merges_file")


def require_repository_name(name: str) -> None:
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name, re.ASCII):
        cause = "is not a Hub repository's name."
        raise InputError(f"--out {name}", cause, "Write it as owner/name.", key="export.out")


def _public_name(name: str) -> str:
    """A model's or a file's name, without the folder or the address that it has here."""
    if remote := remote_model(name):
        return remote.name
    return Path(name).name if Path(name).is_absolute() else name


def _cell(text: str) -> str:
    return "`" + re.sub(r"[`|\s]+", " ", text) + "`"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def model_card(target: Target, is_adapter: bool) -> str:
    """The repository's README. It is built from a fixed list of facts, so that no row, path or secret can get in."""
    run = target.run
    base = run.recipe.model.name if run else target.model_spec.source.name
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["luthier"],
    }
    if target.model_spec.is_encoder:
        header |= {"library_name": "sentence-transformers", "pipeline_tag": "text-classification"}
    header |= {} if Path(base).is_absolute() else {"base_model": base}
    kind = "A LoRA adapter for" if is_adapter else "A model fine-tuned from"
    summary = f"{kind} {_cell(_public_name(base))}, made with Luthier."
    lines = ["---", yaml.safe_dump(header).strip(), "---", "", summary, ""]
    if run is None:
        return "\n".join(lines)
    record = run.required_record
    lines += ["## Training", ""]
    lines += ["| Data | Rows | Method | Steps | Batch size | Learning rate |", "|---|---|---|---|---|---|"]
    stages = zip(split_stages(run.recipe), record["provenance"]["data"], record.get("stages", []), strict=False)
    for stage, data, outcome in stages:
        method = METHODS[stage.method] + ("" if stage.method == "full" else f", rank {stage.lora.rank}")
        method = f"{stage.encoder.layers} of its layers, and a head" if stage.encoder.layers else method
        method += f", by {objective_title(stage.objective)}" if stage.objective != "sft" else ""
        for key, helper in stage.helper_models.items():
            method += f", with the {key} {_cell(_public_name(helper.name))}" if helper else ""
        plus = "" if stage.optimizer.lora_plus in (None, 1) else f", LoRA+ x{stage.optimizer.lora_plus:g}"
        names = ", ".join(_cell(_public_name(source.path)) for source in stage.data.sources)
        rows, steps, rate = f"{data['rows']:,}", f"{outcome['steps']:,}", f"{stage.optimizer.lr:g}{plus}"
        lines.append(_row([names, rows, method, steps, str(stage.training.batch_size), rate]))
    after = record["stages"][-1]["after"] if target.folder == run.output else None
    assessment = record.get("assessment") if after else None
    if assessment:
        titles, scores = task_table(assessment)
        reasons = verdict_findings(assessment["verdict"])
        lines += ["", "## Verdict", "", " ".join([HEADLINES[assessment["verdict"]["outcome"]], *reasons])]
        lines += ["", _row(titles), "|---|---|", *map(_row, scores)]
        lines += [f"\n{label}: {text}." for label, text in detail_lines(assessment)]
    if after:
        lines += ["", f"## Scores on {after['examples']:,} held-out examples", ""]
        lines += ["| | Before | After |", "|---|---|---|", *map(_row, score_lines(record.get("before"), after))]
    return "\n".join(lines) + "\n"


def _remove_paths(folder: Path) -> None:
    for path in (folder / name for name in (ADAPTER_CONFIG, "config.json", "tokenizer_config.json")):
        if path.is_file():
            content = read_json(path)
            names = {key: _public_name(content[key]) for key in PATH_KEYS if isinstance(content.get(key), str)}
            write_json(path, content | names)


def _empty_repository(api: HfApi, settings: Export) -> Any:
    """A new repository, or the empty one that a failed upload left."""
    try:
        return api.create_repo(settings.out, private=not settings.public)
    except HfHubHTTPError as error:
        if error.response.status_code != 409:
            raise
    address = api.create_repo(settings.out, exist_ok=True)
    info = api.model_info(address.repo_id)
    if any(sibling.rfilename != ".gitattributes" for sibling in info.siblings or []):
        cause = "holds files already, and an export overwrites nothing."
        raise InputError(f"--out {settings.out}", cause, "Pick a new name.", key="export.out")
    if info.private is False and not settings.public:
        cause = "exists and is public."
        raise InputError(f"--out {settings.out}", cause, "Add --public, or pick a new name.", key="export.out")
    return address


def export_to_hub(target: Target, settings: Export) -> ExportReport:
    is_adapter, warnings = target.is_adapter and not settings.merge, []
    if is_adapter and settings.dtype != "auto":
        raise InputError("--dtype", "applies to a merged model.", "Add --merge, or leave it out.", key="export.dtype")
    if is_adapter and Path(target.model_spec.source.name).is_absolute():
        cause = "The adapter's base is a local folder, which others cannot load."
        warnings.append(f"{cause} --merge uploads a whole model.")
    with tempfile.TemporaryDirectory() as name:
        folder, details = Path(name), ExportReport()
        if target.model_spec.is_encoder:
            details = export_encoder(target, folder)
        elif is_adapter:
            export_adapter(target, folder)
            details = with_answers_checked(target, details, folder)
        else:
            details = with_answers_checked(target, export_merged(target, folder, settings.dtype), folder)
        _remove_paths(folder)
        (folder / "README.md").write_text(model_card(target, is_adapter), encoding="utf-8")
        files = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        try:
            api = HfApi()
            address = _empty_repository(api, settings)
            additions = [CommitOperationAdd(inside, str(path)) for inside, path in files.items()]
            commit = api.create_commit(address.repo_id, additions, commit_message="Add a model trained with Luthier")
        except InputError:
            raise
        except Exception as error:  # The client raises errors of its own, of its HTTP library and of the system.
            raise RunError(
                f"The upload to {settings.out} failed ({first_line(error)}). Nothing here has changed. "
                "Check the connection and that HF_TOKEN may write, then repeat the command."
            ) from error
    warnings = details.get("warnings", []) + warnings
    return {**details, "out": str(address), "commit": commit.oid, "private": not settings.public, "warnings": warnings}
