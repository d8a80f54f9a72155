"""`luthier chat`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from luthier.cli.parameters import MaxNewTokensOption, TargetArgument, TargetSetOption, TemperatureOption, with_options
from luthier.display import visible
from luthier.errors import InputError
from luthier.recipe.options import MAX_TURNS, PRECISION, TOOL
from luthier.recipe.schema import Episodes

if TYPE_CHECKING:
    from rich.console import Console

    from luthier.generation.episodes import Episode
    from luthier.generation.target import ChatSettings, Target

HELP = "/reset starts again, /compare shows or hides the base model, /image FILE adds a picture, /exit or Ctrl-D ends."
ENDINGS = {
    "cut off": "(cut off at --max-new-tokens)",
    "out of turns": "(stopped at --max-turns)",
    "out of room": "(stopped, since a result is longer than the model can read)",
}
Show = Callable[[str, str], None]


@contextmanager
def _one_column() -> Iterator[Show]:
    shown = ""

    def show(_: str, text: str) -> None:
        nonlocal shown
        if text.startswith(shown):
            print(visible(text[len(shown) :]), end="", flush=True)
            shown = text

    yield show
    print()


@contextmanager
def _two_columns(console: "Console") -> Iterator[Show]:
    from rich.live import Live

    from luthier.cli.printing import make_table

    texts = {"Tuned": "", "Base": ""}
    with Live(console=console, vertical_overflow="visible") as live:

        def show(side: str, text: str) -> None:
            texts[side] = text
            live.update(make_table(list(texts), [list(texts.values())], ruled=True))

        yield show
    if not console.is_terminal:
        console.line()  # Rich ends a live display's last line only on a terminal.


class _Session:
    def __init__(
        self, target: "Target", console: "Console", compare: bool, settings: "ChatSettings", tools: Episodes
    ) -> None:
        self.toolbox = target.toolbox(tools)
        self.target, self.console, self.settings, self.compare = target, console, settings, False
        self.histories: dict[str, list[Any]] = {"Tuned": [], "Base": []}
        self.pictures = ""
        if compare:
            self.toggle_base()

    def toggle_base(self) -> None:
        if not self.target.has_base:
            raise InputError(self.target.name, "is neither a run nor an adapter, so it has no base model to show.")
        self.compare = not self.compare
        self.histories["Base"] = list(self.histories["Tuned"])

    def show(self, file: str) -> None:
        """The picture goes with the next message."""
        from luthier.generation.target import ShownPictures

        self.pictures += ShownPictures(self.target, Path())(Path(file).expanduser())

    def _play(self, side: str, turns: list[Any], show: Show) -> "Episode":
        from luthier.generation.episodes import lines_of
        from luthier.generation.target import episode_of

        def on_turn(turn: Any) -> None:
            lines.extend(lines_of(turn))
            show(side, "\n".join(lines))

        assert self.toolbox is not None
        lines: list[str] = []
        return episode_of(self.target, turns, self.settings, self.toolbox, base=side == "Base", on_turn=on_turn)

    def answer(self, message: str) -> None:
        from luthier.data.samples import Turn
        from luthier.generation.target import reply

        notes: list[str] = []
        message, self.pictures = self.pictures + message, ""
        with _two_columns(self.console) if self.compare else _one_column() as show:
            for side in ("Tuned", "Base") if self.compare else ("Tuned",):
                turns = [*self.histories[side], Turn("user", message)]
                if self.toolbox:
                    episode = self._play(side, turns, show)
                    self.histories[side] = turns + episode.turns
                    notes += filter(None, [ENDINGS.get(str(episode.ending))])
                    continue
                answer = reply(self.target, turns, self.settings, base=side == "Base", on_text=partial(show, side))
                show(side, answer.text)
                self.histories[side] = [*turns, Turn("assistant", answer.text)]
                notes += [] if answer.finished else [ENDINGS["cut off"]]
                if answer.confidence is not None and side == "Tuned":
                    notes.append(f"(confidence {answer.confidence:.2f})")
        for note in dict.fromkeys(notes):
            print(note, file=sys.stderr)

    def converse(self) -> None:
        print(HELP, file=sys.stderr)
        with suppress(EOFError):
            while (message := input("> " if sys.stdin.isatty() else "")).strip() not in ("/exit", "/quit"):
                try:
                    if message.strip() == "/reset":
                        self.histories = {side: [] for side in self.histories}
                    elif message.strip() == "/compare":
                        self.toggle_base()
                    elif message.strip() == "/help":
                        print(HELP, file=sys.stderr)
                    elif message.startswith("/image "):
                        self.show(message.removeprefix("/image ").strip())
                    elif message.strip() or self.pictures:
                        self.answer(message)
                except InputError as error:
                    print(visible(str(error)), file=sys.stderr)
                except KeyboardInterrupt:
                    print("\n(interrupted)", file=sys.stderr)


@with_options([TOOL, MAX_TURNS, PRECISION])
def chat(
    target: TargetArgument,
    message: Annotated[str | None, typer.Option(metavar="TEXT", help="Print one reply and exit.")] = None,
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A picture with the message. Repeatable.")
    ] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Show the base model's reply beside it.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="In place of training's system prompt.")] = None,
    max_new_tokens: MaxNewTokensOption = 512,
    temperature: TemperatureOption = 0.0,
    overrides: TargetSetOption = None,
    **options: Any,
) -> None:
    """Talk to a model, prompted and stopped as in training."""
    from luthier.api.common import libraries, target_recipe
    from luthier.cli.printing import open_console
    from luthier.recipe.loading import load_recipe

    tools = load_recipe(None, {name: options.pop(name, None) for name in ("tool", "max_turns")}).episodes
    recipe = target_recipe(target, None, overrides or (), options)
    with libraries():
        from luthier.generation.target import ChatSettings, Target

        opened = Target(recipe.model, recipe.runtime, recipe.data.chat_template)
        session = _Session(opened, open_console(), compare, ChatSettings(system, max_new_tokens, temperature), tools)
        if opened.prompting.task and opened.prompting.task.kind == "episodes" and not tools.are_on:
            print("This model was trained with tools. To let it use them, name them with --tool.", file=sys.stderr)
        for note in opened.prompting.layout_notes:
            print(visible(note), file=sys.stderr)
        for file in image or ():
            session.show(file)
        columns = opened.prompting.columns
        if image and message is None and columns.pictures and not columns.prompts:
            message = ""  # It was trained on pictures alone.
        if message is None:
            session.converse()
        else:
            session.answer(message)
