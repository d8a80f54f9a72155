"""The command `synthesize`."""

from typing import Annotated, Any

import typer

import luthier
from luthier.cli.parameters import JsonOption, SetOption, print_json, with_options
from luthier.display import counted, program, quoted_path, short_path
from luthier.recipe.options import PRECISION


@with_options([PRECISION])
def synthesize(
    documents: Annotated[
        list[str], typer.Argument(metavar="DOCS", help="PDF, DOCX, HTML, Markdown or text: files, folders or globs.")
    ],
    teacher: Annotated[str, typer.Option(metavar="MODEL", help="The model that writes, or MODEL@ADDRESS.")],
    out: Annotated[str, typer.Option(metavar="FILE", help="The JSON Lines file to write.")],
    questions: Annotated[int, typer.Option(min=1, metavar="N", help="Most questions about one passage.")] = 3,
    about: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The documents' subject, for questions to name.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Ask only about the first N passages.")] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Make questions and answers from documents. Repeat the command to go on after an interruption."""
    from luthier.cli.monitor import resumable
    from luthier.cli.printing import open_console, print_labelled, print_notes

    options |= {"questions": questions, "about": about, "limit": limit, "set": overrides or ()}
    console = open_console(stderr=as_json)
    with resumable(console) as monitor:
        report = luthier.synthesize(documents, teacher, out, on_event=monitor, **options)
    print_notes(console, report["warnings"])
    earlier = f", of which {report['resumed_at']:,} were done earlier" if report["resumed_at"] else ""
    written = f"{counted(report['rows'], 'model-written row')}; {sum(report['dropped'].values()):,} dropped"
    lines = [
        ("Read", f"{counted(report['files'], 'file')}, {counted(report['passages'], 'passage')}{earlier}"),
        (
            "Output",
            f"{short_path(out)}: {written}",
        ),
        (
            "Next",
            f"read some, since they can be wrong; then {program()} train {quoted_path(out)}",
        ),
    ]
    print_labelled(console, lines)
    if as_json:
        print_json(report)
