"""`luthier export`. Nothing is overwritten, and a result appears whole or not at all."""

from collections.abc import Sequence
from pathlib import Path

from luthier.display import program, quoted_path, short_path
from luthier.errors import InputError, RunError, explain_os_error
from luthier.exports.checking import with_answers_checked
from luthier.exports.encoders import export_encoder, export_onnx, require_onnx
from luthier.exports.gguf.writing import export_gguf, require_convertible
from luthier.exports.hub import export_to_hub, require_repository_name
from luthier.exports.merged import export_adapter, export_merged, require_plain_adapter
from luthier.generation.target import Target
from luthier.recipe.schema import DEFAULT_MODEL, BaseModelSpec, Export, Recipe
from luthier.recipe.stages import split_stages
from luthier.runs.moves import with_moved_inputs
from luthier.runs.results import ExportReport
from luthier.runs.run import Run
from luthier.storage import atomic_folder, write_json
from luthier.weights.model_spec import ModelSpec

RUN = "{run}"


def _is_taken(path: Path) -> bool:
    return path.is_symlink() or path.is_file() or (path.is_dir() and any(path.iterdir()))


def _require_kind_of_model(settings: Export, model_spec: ModelSpec) -> None:
    name = short_path(model_spec.source.name)
    if settings.to == "onnx" and not model_spec.is_encoder:
        fix = "Use --to gguf or --to merged. Labels, tags and scores get an encoder when no --model is named."
        raise InputError("--to onnx", f"is for encoders, and {name} is a language model.", fix, key="export.to")
    if model_spec.is_encoder and settings.to in ("gguf", "adapter"):
        cause = f"is for language models, and {name} is an encoder."
        fix = f"Use --to onnx or --to merged. For a language model, train again with: --model {DEFAULT_MODEL}"
        raise InputError(f"--to {settings.to}", cause, fix, key="export.to")
    if model_spec.is_encoder and settings.dtype not in ("auto", "fp32"):
        raise InputError("--dtype", "is for language models. An encoder is kept in fp32.", "Leave it out.")
    if settings.to == "onnx":
        require_onnx()


def _check(settings: Export, model_spec: ModelSpec, *, is_adapter: bool, has_pictures: bool) -> None:
    applies_to = {"dtype": ("merged", "hub"), "quant": ("gguf",), "merge": ("hub",), "public": ("hub",)}
    for option in settings.model_dump(exclude_defaults=True).keys() & applies_to.keys():
        if settings.to not in applies_to[option]:
            raise InputError(f"--{option}", f"applies only to --to {' or '.join(applies_to[option])}.", "Leave it out.")
    _require_kind_of_model(settings, model_spec)
    if settings.to == "hub":
        require_repository_name(settings.out)
    elif RUN not in settings.out and _is_taken(Path(settings.out).expanduser()):
        cause = "exists already, and an export overwrites nothing."
        raise InputError(short_path(settings.out), cause, "Pick a new name.")
    if is_adapter and (settings.to == "adapter" or (settings.to == "hub" and not settings.merge)):
        require_plain_adapter(model_spec)
    if settings.to == "gguf":
        require_convertible(model_spec, settings.quant, has_pictures=has_pictures)


def export_target(target: Target, settings: Export) -> ExportReport:
    has_pictures = bool(target.prompting.columns.pictures or (target.run and target.run.recipe.model.picture_size))
    _check(settings, target.model_spec, is_adapter=target.is_adapter, has_pictures=has_pictures)
    out, details = Path(settings.out).expanduser().absolute(), ExportReport()
    if settings.to == "hub":
        return {"to": "hub", **export_to_hub(target, settings)}
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        if settings.to == "gguf":
            details = export_gguf(target, out, settings.quant)
        elif settings.to == "recipe":
            if target.run is None:
                raise InputError(short_path(target.name), "is not a run, so it has no recipe.")
            write_json(out, with_moved_inputs(target.run, target.run.recipe).model_dump(mode="json", warnings=False))
        else:
            with atomic_folder(out) as folder:
                if settings.to == "onnx":
                    details = export_onnx(target, folder)
                elif settings.to == "merged" and target.model_spec.is_encoder:
                    details = export_encoder(target, folder)
                elif settings.to == "merged":
                    details = export_merged(target, folder, settings.dtype)
                elif settings.to == "tokenizer":
                    target.prompting.save_tokenizer(folder, target.model_spec.vocabulary)
                elif target.is_adapter:
                    export_adapter(target, folder)
                else:
                    cause = "is a whole model, not an adapter."
                    raise InputError(short_path(target.name), cause, "Use --to merged.", key="export.to")
    except OSError as error:
        cause = explain_os_error(error)
        raise RunError(f"{short_path(out)}: cannot be written. {cause} Nothing was left there.") from error
    report: ExportReport = {"to": settings.to, "out": str(out), **details}
    if settings.to not in ("tokenizer", "recipe") and (notes := target.prompting.layout_notes):
        report["warnings"] = [*notes, *report.get("warnings", [])]
    if settings.to in ("tokenizer", "recipe") or target.model_spec.is_encoder:
        return report
    if has_pictures and (vision := target.model_spec.vision) and vision.ratio:
        padding = f"pad each picture with white until one side is at most {vision.ratio} times the other"
        report["warnings"] = [f"Outside Luthier, {padding}, as in training.", *report.get("warnings", [])]
    return with_answers_checked(target, report, Path(report.get("file", out)))


def check_planned_exports(recipe: Recipe, model_spec: ModelSpec) -> tuple[Export, ...]:
    """Refuse before training what would fail after it. Returns the exports with absolute paths, for a resume."""
    for settings in recipe.export:
        is_adapter = split_stages(recipe)[-1].method != "full"
        _check(settings, model_spec, is_adapter=is_adapter, has_pictures=bool(recipe.model.picture_size))
    return tuple(
        each if each.to == "hub" or RUN in each.out else each.replace(out=str(Path(each.out).expanduser().absolute()))
        for each in recipe.export
    )


def export_as_planned(run: Run, exports: Sequence[Export], trust_remote_code: bool) -> list[str]:
    """Make the exports. Returns a message for each one that failed."""
    failures, begun = [], {event["out"] for event in run.events("exporting")}
    for settings in exports:
        out = settings.out.replace(RUN, str(run.path))
        if settings.out in begun and settings.to != "hub" and _is_taken(Path(out)):
            continue  # It was finished just before a crash.
        run.begin_phase(f"Exporting to {short_path(out)}")
        run.log({"event": "exporting", "out": settings.out})
        try:
            target = Target(BaseModelSpec(name=str(run.path), trust_remote_code=trust_remote_code))
            run.log({"event": "export", **export_target(target, settings.replace(out=out))})
        except (InputError, RunError) as error:
            failures.append(
                f"Training is done, but an export failed: {error}\nRepeat it with: {program()} export "
                f"{quoted_path(run.path)} --to {settings.to} --out {quoted_path(out)}"
            )
    return failures
