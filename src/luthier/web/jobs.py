"""Work that outlasts a request, so that a reload finds it again: an export, predictions, rows from documents."""

import threading
from collections.abc import Callable
from typing import Any

import gradio as gr

from luthier.display import Progress
from luthier.web.markup import AS_TYPED, Update, explain, html, panel

SECONDS_BETWEEN_LOOKS = 1.0
Work = Callable[[Progress], str]
"""It returns the HTML of its outcome."""


class Job:
    """One at a time, with the button that starts it and the panel that shows it."""

    def __init__(self, label: str, name: str) -> None:
        self.button = gr.Button(label, variant="primary", size="lg", elem_id=name)
        self.view = panel(elem_id=f"{name}-report")
        self.timer = gr.Timer(SECONDS_BETWEEN_LOOKS, active=False)
        self.shown, self._busy = "", threading.Lock()
        self._also: Callable[[], Update] = dict

    def _carry_out(self, work: Work) -> None:
        def progress(text: str) -> None:
            self.shown = html().busy(text)

        try:
            self.shown = work(progress)
        except Exception as error:
            self.shown = html().problem(explain(error))
        finally:
            self._busy.release()

    @property
    def is_busy(self) -> bool:
        return self._busy.locked()

    def look(self) -> Update:
        is_busy = self.is_busy
        state = {self.button: gr.update(interactive=not is_busy), self.timer: gr.Timer(active=is_busy)}
        return state | {self.view: self.shown} | self._also()

    def connect(
        self,
        page: Any,
        inputs: list[Any],
        work: Callable[..., str],
        also: tuple[set[Any], Callable[[], Update]] | None = None,
    ) -> set[Any]:
        """`work` takes the progress and the inputs' values. `also` has other views that follow it. Returns all."""
        views, self._also = also or (set(), dict)
        views = views | {self.button, self.view, self.timer}

        def start(*values: Any) -> Update:
            if self._busy.acquire(blocking=False):
                self.shown = html().busy("Starting…")
                threading.Thread(target=self._carry_out, args=[lambda p: work(p, *values)], daemon=True).start()
            return self.look()

        self.button.click(start, inputs, views, **AS_TYPED)
        gr.on([self.timer.tick, page.load], self.look, None, views, **AS_TYPED)
        return views
