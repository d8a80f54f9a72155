"""Work that outlasts a request, so that a reload finds it again: an export, predictions, rows from documents."""

import json
import threading
from collections.abc import Callable, Sequence
from typing import Any

import gradio as gr

from luthier.web.apart import JobProgress
from luthier.web.markup import AS_TYPED, Update, error_html, html, panel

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
