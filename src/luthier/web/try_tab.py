"""The Try it tab: the base model and the tuned one, side by side."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gradio as gr

from luthier.data.pictures import data_url, read_picture
from luthier.data.rows import BadRow
from luthier.data.samples import Turn
from luthier.data.shapes.pictures import picture_from
from luthier.data.sources.in_memory import LONGEST_EDGE
from luthier.errors import InputError
from luthier.web import models
from luthier.web.live import follow
from luthier.web.markup import AS_TYPED, QUIETLY, Update, error_html, html, panel
from luthier.web.workspace import Workspace

Exchange = dict[str, Any]
"""A message, each side's reply to it, and which replies were cut off. A picture is known while it is "held"."""
SIDES = ("tuned", "base")
HINT = "Write a message like those in your data"
SAY_IF_IT_WAITS = """() => document.querySelector('#conversation [data-replying]')
  ? '<p class="note" role="status">Your message is sent when these replies have ended.</p>' : ''"""
TAKE_MESSAGE = "(message, picture) => [JSON.stringify([message, picture, Date.now()]), '', '']"
"""It leaves the box at once, so that what is typed next cannot be sent in its place."""


def _turns(exchanges: list[Exchange], side: str) -> list[Turn]:
    """The conversation as one of the models has had it, with its own replies."""
    pairs = (
        (Turn("user", each["picture"] + each["message"]), Turn("assistant", each[side] or "")) for each in exchanges
    )
    return [turn for pair in pairs for turn in pair][:-1]


class TryTab:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.exchanges = workspace, gr.State([])
        self.run = gr.Dropdown([], value=None, label="Run", filterable=False, interactive=True, elem_id="try-run")
        self.conversation = panel(html().conversation([]), elem_id="conversation")
        self.latest = gr.State("")
        self.message = gr.Textbox(label="Message", placeholder=HINT, submit_btn="Send")
        self.problem, self.attached = panel(), panel(elem_id="attached")
        self.sent, self.picture = gr.Textbox(visible="hidden"), gr.Textbox(visible="hidden")
        with gr.Row(elem_classes="actions"):
            self.clear = gr.Button("New conversation", size="md")
            self.attach = gr.UploadButton("Add a picture", file_types=["image"], size="md", visible=False)
        with gr.Accordion("Reply settings", open=False) as self.settings, gr.Row():
            self.system = gr.Textbox(label="System prompt for the replies", placeholder="as in training")
            self.temperature = gr.Slider(0, 2, 0, step=0.05, label="Randomness (temperature)")
            self.length = gr.Slider(16, 2048, 256, step=16, label="Most tokens in a reply")

    def connect(self) -> None:
        inputs = {self.run, self.sent, self.exchanges, self.system, self.temperature, self.length}
        views = [self.exchanges, self.conversation, self.latest, self.problem]
        self.message.submit(
            None, [self.message, self.picture], [self.sent, self.message, self.picture], js=TAKE_MESSAGE
        )
        self.message.submit(None, None, self.problem, js=SAY_IF_IT_WAITS)
        # A message sent during a reply waits for it. Gradio would otherwise ignore the press.
        replying = self.sent.change(self._reply, inputs, set(views), trigger_mode="multiple", **AS_TYPED)
        # A slow browser may draw one reply's last pieces after those of the next.
        replying.success(lambda latest: latest, self.latest, self.conversation, trigger_mode="always_last", **AS_TYPED)
        fresh = [self.clear.click, self.run.change]
        gr.on(fresh, self._begin_anew, None, set(views), cancels=[replying], **AS_TYPED)
        self.run.change(self._offer, self.run, [self.attach, self.settings, self.message, self.picture], **AS_TYPED)
        self.attach.upload(self._take_picture, self.attach, [self.picture, self.problem], **QUIETLY)
        self.picture.change(lambda url: html().attached(url), self.picture, self.attached, **AS_TYPED)

    def _showing(self, exchanges: list[Exchange], is_replying: bool = False) -> Update:
        return dict.fromkeys([self.conversation, self.latest], html().conversation(exchanges, is_replying))

    def _begin_anew(self) -> Update:
        return self._showing([]) | {self.exchanges: [], self.problem: ""}

    def _offer(self, name: str | None) -> tuple[Any, Any, Any, str]:
        """The controls that this run's model has a use for."""
        plan: Mapping[str, Any] = {}
        with suppress(InputError):
            plan = follow(self.workspace.run(name)).plan
        hint = HINT
        if "encoder" in plan and len(columns := plan["prompt_columns"]) > 1:
            hint = f"Write {', then '.join(columns)}, with an empty line between them (Shift+Enter)"
        shown = gr.update(visible="pictures" in plan), gr.update(visible="encoder" not in plan)
        return *shown, gr.update(placeholder=hint), ""

    def _take_picture(self, uploaded: str) -> tuple[str, str]:
        """It goes to the browser as a data URL, and comes back with the message."""
        try:
            image = read_picture(Path(uploaded).read_bytes(), Path(uploaded).name).open()
        except BadRow as error:
            return "", error_html(InputError(cause=f"{str(error).capitalize()}."))
        finally:
            Path(uploaded).unlink()
        image.thumbnail((LONGEST_EDGE, LONGEST_EDGE))
        return data_url(image), ""

    def _reply(self, typed: Update) -> Iterator[Update]:
        message, url, _ = json.loads(typed[self.sent])
        picture = picture_from(url, None, "") if url else None
        exchange: Exchange = {"message": message, "picture": str(picture or ""), "tuned": None, "base": None, "cut": []}
        exchange |= {"thumbnail": picture and picture.thumbnail(), "held": picture}
        exchanges = [*typed[self.exchanges], exchange]
        options = {"system": typed[self.system] or None, "temperature": typed[self.temperature]}
        try:
            folder = self.workspace.weights(typed[self.run])
            if not (message.strip() or picture):
                raise InputError(cause="The message is empty.", fix="Write one first.")
            yield self._showing(exchanges, True) | {self.problem: ""}
            for side in SIDES:
                options |= {"base": side == "base", "max_new_tokens": int(typed[self.length])}
                pieces = models.stream_reply(str(folder), folder.stat().st_mtime, _turns(exchanges, side), **options)
                with closing(pieces):
                    for text, is_cut, confidence in pieces:
                        exchange[side] = text or None
                        exchange.update({"confidence": confidence} if side == "tuned" else {})
                        if is_cut and side not in exchange["cut"]:
                            exchange["cut"].append(side)
                        yield self._showing(exchanges, True)
                exchange[side] = exchange[side] or ""
        except Exception as error:
            unanswered = [exchange | {"failed": True}] * bool(message.strip())  # It can still be copied.
            yield self._showing([*exchanges[:-1], *unanswered]) | {self.problem: error_html(error)}
        else:
            yield self._showing(exchanges) | {self.exchanges: exchanges}
