"""The Try it tab: the base model and the tuned one, side by side."""

from collections.abc import Iterator
from contextlib import closing
from typing import Any

import gradio as gr

from luthier.data.samples import Turn
from luthier.errors import InputError
from luthier.web import models
from luthier.web.markup import AS_TYPED, QUIETLY, Update, error_html, html, panel
from luthier.web.workspace import Workspace

Exchange = dict[str, Any]
"""A message, each side's reply to it, and which replies were cut off."""
SIDES = ("tuned", "base")
SAY_IF_IT_WAITS = """() => document.querySelector('#conversation [data-replying]')
  ? '<p class="note" role="status">Your message is sent when these replies have ended.</p>' : ''"""


def _turns(exchanges: list[Exchange], side: str) -> list[Turn]:
    """The conversation as one of the models has had it, with its own replies."""
    pairs = ((Turn("user", each["message"]), Turn("assistant", each[side] or "")) for each in exchanges)
    return [turn for pair in pairs for turn in pair][:-1]


class TryTab:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.exchanges = workspace, gr.State([])
        self.run = gr.Dropdown([], value=None, label="Run", filterable=False, interactive=True, elem_id="try-run")
        self.conversation = panel(html().conversation([]), elem_id="conversation")
        hint = "Write a message like those in your data"
        self.message = gr.Textbox(label="Message", placeholder=hint, submit_btn="Send")
        self.problem = panel()
        with gr.Row(elem_classes="actions"):
            self.clear = gr.Button("New conversation", size="md")
        with gr.Accordion("Reply settings", open=False), gr.Row():
            self.system = gr.Textbox(label="System prompt for the replies", placeholder="as in training")
            self.temperature = gr.Slider(0, 2, 0, step=0.05, label="Randomness (temperature)")
            self.length = gr.Slider(16, 2048, 256, step=16, label="Most tokens in a reply")

    def connect(self) -> None:
        inputs = {self.run, self.message, self.exchanges, self.system, self.temperature, self.length}
        views = [self.exchanges, self.conversation, self.problem]
        # A message sent during a reply waits for it. Gradio would otherwise ignore the press.
        options = QUIETLY | {"trigger_mode": "always_last"}
        replying = self.message.submit(self._reply, inputs, {*views, self.message}, **options)
        self.message.submit(None, None, self.problem, js=SAY_IF_IT_WAITS)
        fresh = [self.clear.click, self.run.input]
        gr.on(fresh, lambda: ([], html().conversation([]), ""), None, views, cancels=[replying], **AS_TYPED)

    def _reply(self, typed: Update) -> Iterator[Update]:
        message = typed[self.message]
        exchange: Exchange = {"message": message, "tuned": None, "base": None, "cut": []}
        exchanges = [*typed[self.exchanges], exchange]
        options = {"system": typed[self.system] or None, "temperature": typed[self.temperature]}
        try:
            folder = self.workspace.weights(typed[self.run])
            if not message.strip():
                raise InputError(cause="The message is empty.", fix="Write one first.")
            yield {self.conversation: html().conversation(exchanges, True), self.message: "", self.problem: ""}
            for side in SIDES:
                options |= {"base": side == "base", "max_new_tokens": int(typed[self.length])}
                pieces = models.stream_reply(str(folder), folder.stat().st_mtime, _turns(exchanges, side), **options)
                with closing(pieces):
                    for text, is_cut in pieces:
                        exchange[side] = text or None
                        if is_cut and side not in exchange["cut"]:
                            exchange["cut"].append(side)
                        yield {self.conversation: html().conversation(exchanges, True)}
                exchange[side] = exchange[side] or ""
        except Exception as error:
            shown = {self.conversation: html().conversation(exchanges[:-1]), self.message: message}
            yield shown | {self.problem: error_html(error)}
        else:
            yield {self.exchanges: exchanges, self.conversation: html().conversation(exchanges)}
