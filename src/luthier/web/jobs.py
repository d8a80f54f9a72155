"""Work that outlasts a request, so that a reload finds it again: an export, predictions, rows from documents."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any, TextIO

import gradio as gr

import luthier
from luthier.display import Progress
from luthier.errors import InputError, RunError
from luthier.runs.events import Event
from luthier.web.markup import AS_TYPED, Update, error_html, html, panel


def last_line(printed: IO[bytes]) -> str:
    printed.seek(0)
    return printed.read().decode(errors="replace").strip().rpartition("\n")[2]


def call_apart(function: str, progress: Progress | None = None, **arguments: Any) -> dict[str, Any]:
    command, answer = [sys.executable, "-P", "-m", __name__, function], dict[str, Any]()
    with tempfile.TemporaryFile() as printed:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=printed) as process:
            assert process.stdin and process.stdout
            with process.stdin:
                process.stdin.write(json.dumps({"arguments": arguments, "reports": bool(progress)}).encode())
            for answer in map(json.loads, process.stdout):
                if progress and "phase" in answer:
                    progress(answer["phase"])
        if process.returncode < 0:
            raise RunError("It was killed, perhaps for its memory.")
        if process.returncode:
            raise RunError(f"Something unforeseen went wrong ({last_line(printed)}).")
    if "refusal" in answer:
        first, *others = (InputError(**fields) for fields in answer["refusal"])
        raise first.with_others(others)
    if "error" in answer:
        raise RunError(answer["error"])
    return dict(answer["result"])


def _answer(function: str, replies: TextIO) -> dict[str, Any]:
    """Call the function. An error is passed on as data, since among printed progress it could not be found."""

    def report(event: Event) -> None:
        if event["event"] == "phase":
            print(json.dumps({"phase": event["name"]}), file=replies, flush=True)

    request = json.load(sys.stdin)
    arguments = request["arguments"] | ({"on_event": report} if request["reports"] else {})
    try:
        return {"result": getattr(luthier, function)(*arguments.pop("runs", ()), **arguments)}
    except InputError as error:
        names = ("key", "place", "cause", "fix")
        return {"refusal": [{name: getattr(each, name) for name in names} for each in (error, *error.others)]}
    except RunError as error:
        return {"error": str(error)}


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as own_output:
        os.dup2(2, 1)  # What libraries print must not pass for a reply.
        print(json.dumps(_answer(sys.argv[1], own_output)), file=own_output)


SECONDS_BETWEEN_LOOKS = 1.0


class BackgroundJob:
    """One at a time, with the button that starts it and the panel that shows it."""

    def __init__(self, label: str, name: str, other_views: Callable[[], Update] = dict) -> None:
        """`other_views` gives the state of any other components that follow the job."""
        self.other_views = other_views
        self.button = gr.Button(label, variant="primary", size="lg", elem_id=name)
        self.view = panel(elem_id=f"{name}-report")
        self.timer = gr.Timer(SECONDS_BETWEEN_LOOKS, active=False)
        self.shown, self._busy = "", threading.Lock()

    def _carry_out(self, work: Callable[..., str], *values: Any) -> None:
        def progress(text: str) -> None:
            self.shown = html().busy(text)

        try:
            self.shown = work(progress, *values)
        except Exception as error:
            self.shown = error_html(error)
        finally:
            self._busy.release()

    @property
    def is_busy(self) -> bool:
        return self._busy.locked()

    def look(self) -> Update:
        is_busy = self.is_busy
        state = {self.button: gr.update(interactive=not is_busy), self.timer: gr.Timer(active=is_busy)}
        return state | {self.view: self.shown} | self.other_views()

    def connect(self, page: Any, inputs: list[Any], work: Callable[..., str], *others: Any) -> set[Any]:
        """`work` takes the progress and the inputs' values, and gives HTML. Returns its views, with the `others`."""
        views = {self.button, self.view, self.timer, *others}

        def start(*values: Any) -> Update:
            if self._busy.acquire(blocking=False):
                self.shown = html().busy("Starting…")
                threading.Thread(target=self._carry_out, args=[work, *values], daemon=True).start()
            return self.look()

        self.button.click(start, inputs, views, **AS_TYPED)
        gr.on([self.timer.tick, page.load], self.look, None, views, **AS_TYPED)
        return views
