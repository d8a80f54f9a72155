"""Plans, examples and results in the terminal. Users' text is never read as markup or control codes."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from luthier.display import counted, quoted_path, short_path, shorten, visible
from luthier.runs.run import Run
from luthier.runs.wording import plan_lines, score_lines, verdict


def open_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 120
    return console


def say(console: Console, text: str, style: str = "") -> None:
    console.print(Text(visible(text), style), soft_wrap=True)


def print_labelled(console: Console, lines: Iterable[tuple[str, str]]) -> None:
    for label, text in lines:
        console.print(Text.assemble((f"{label:<9}", "bold"), visible(text)), soft_wrap=True)


def print_table(console: Console, header: Sequence[str], rows: Iterable[Sequence[str]], *, ruled: bool = False) -> None:
    table = Table(show_lines=True) if ruled else Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(visible(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(visible(cell)) for cell in row))
    console.print(table)


def print_example(console: Console, example: dict[str, Any], title: str, limit: int) -> None:
    say(console, f"\n{title}, with the trained part in ⟦ ⟧:", "bold")
    text, spans = Text(), example["spans"]
    for span in spans if len(spans) <= 9 else [*spans[:4], {"text": " … ", "trained": False}, *spans[-4:]]:
        content = visible(shorten(str(span["text"]), limit))
        text.append(f"⟦{content}⟧" if span["trained"] else content, "bold green" if span["trained"] else "dim")
    text.rstrip()
    console.print(text, soft_wrap=True)


def print_plan(console: Console, plan: dict[str, Any], limit: int = 400) -> None:
    print_labelled(console, plan_lines(plan))
    for number, example in enumerate(plan["preview"], 1):
        print_example(console, example, f"Example {number}", limit)
    console.print()
    for warning in plan["warnings"]:
        say(console, f"Note: {warning}", "yellow")


def print_result(console: Console, run: Run) -> None:
    result = run.result
    before, after = result.get("before"), result.get("after")
    console.print()
    if after:
        print_table(
            console,
            [f"On {counted(after['examples'], 'held-out example')}", "Before", "After"],
            score_lines(before, after),
        )
    if samples := result.get("samples"):
        console.print()
        rows = [
            [shorten(sample[key].strip(), 200) for key in ("prompt", "expected", "before", "after")]
            for sample in samples
        ]
        print_table(console, ["Prompt", "Expected", "Before", "After"], rows, ruled=True)
    say(console, verdict(before, after), "bold")
    print_labelled(
        console,
        [
            ("Output", short_path(run.output)),
            ("Next", f"luthier train --config {quoted_path(run.path / 'recipe.yaml')} --epochs 2"),
        ],
    )
