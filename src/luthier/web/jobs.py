"""Work that outlasts a request, so that a reload finds it again: an export, predictions, rows from documents."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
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


class JobProgress:
    """A job's `Progress`, which also knows the process that `call_apart` has started for it."""

    def __init__(self, show: Progress) -> None:
        self._show, self.was_stopped = show, False
        self.process: subprocess.Popen[bytes] | None = None

    def __call__(self, text: str) -> None:
        self._show(text)

    @property
    def is_at_work(self) -> bool:
        return self.process is not None and self.process.returncode is None

    def stop(self) -> None:
        if self.process and self.is_at_work:
            self.was_stopped = True
            self.process.terminate()


def call_apart(function: str, progress: Progress | None = None, **arguments: Any) -> dict[str, Any]:
    command, answer = [sys.executable, "-P", "-m", __name__, function], dict[str, Any]()
    with tempfile.TemporaryFile() as printed:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=printed) as process:
            assert process.stdin and process.stdout
            if isinstance(progress, JobProgress):
                progress.process = process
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
    """One at a time, with the button that starts it, one that stops it, and the panel that shows it."""

    def __init__(
        self, label: str, name: str, other_views: Callable[[], Update] = dict, *, about: Sequence[Any] = ()
    ) -> None:
        """`other_views` gives the state of any other components that follow the job.

        A result belongs to the values that the components in `about` had, and is shown only while they have them.
        """
        self.other_views, self.about = other_views, list(about)
        self.button = gr.Button(label, variant="primary", size="lg", elem_id=name)
        self.stop = gr.Button("Stop", variant="stop", size="md", visible=False, elem_id=f"{name}-stop")
        self.view = panel(elem_id=f"{name}-report")
        self.timer = gr.Timer(SECONDS_BETWEEN_LOOKS, active=False)
        self.shown: dict[str, str] = {}
        self._busy, self._progress, self._subject = threading.Lock(), JobProgress(print), ""

    def _carry_out(self, work: Callable[..., str], subject: str, *values: Any) -> None:
        try:
            self.shown[subject] = work(self._progress, *values)
        except Exception as error:
            self.shown[subject] = html().note("It was stopped.") if self._progress.was_stopped else error_html(error)
        finally:
            self._busy.release()

    @property
    def is_busy(self) -> bool:
        return self._busy.locked()

    def look(self, *about: Any) -> Update:
        is_busy, subject = self.is_busy, json.dumps(about)
        shown = self.shown.get(subject, "")
        if is_busy and subject != self._subject:
            shown = html().busy("Waiting, since this is being done for another run…") + shown
        state = {self.button: gr.update(interactive=not is_busy), self.timer: gr.Timer(active=is_busy)}
        can_stop = is_busy and subject == self._subject and self._progress.is_at_work
        return state | {self.view: shown, self.stop: gr.update(visible=can_stop)} | self.other_views()

    def connect(
        self, page: Any, inputs: list[Any], work: Callable[..., str], *others: Any, js: str | None = None
    ) -> set[Any]:
        """`work` takes the progress, and the values of `about` and the inputs, and gives HTML.

        `js` may change those values in the browser. Returns the job's views, with the `others`.
        """
        views = {self.button, self.stop, self.view, self.timer, *others}

        def start(*values: Any) -> Update:
            about = values[: len(self.about)]
            if self._busy.acquire(blocking=False):
                self._subject = subject = json.dumps(about)
                self._progress = JobProgress(lambda text: self.shown.update({subject: html().busy(text)}))
                self._progress("Starting…")
                threading.Thread(target=self._carry_out, args=[work, subject, *values], daemon=True).start()
            return self.look(*about)

        self.button.click(start, [*self.about, *inputs], views, js=js, **AS_TYPED)
        self.stop.click(lambda: self._progress.stop(), None, None, **AS_TYPED)
        looks = [self.timer.tick, page.load, *(each.change for each in self.about)]
        gr.on(looks, self.look, self.about, views, trigger_mode="always_last", **AS_TYPED)
        return views
