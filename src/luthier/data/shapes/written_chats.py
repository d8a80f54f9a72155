"""Conversations that a data set has written out as text, in the format of some other model."""

import re

from luthier.data.samples import Turn
from luthier.data.shapes.dialogue import TRANSCRIPT_TURN

ROLES = {
    **dict.fromkeys(("system", "<<sys>>"), "system"),
    **dict.fromkeys(("user", "human", "instruction", "[inst]", "<</sys>>"), "user"),
    **dict.fromkeys(("assistant", "model", "response", "[/inst]"), "assistant"),
}
TURN_OPENINGS = [
    re.compile(each)
    for each in (
        r"<\|im_start\|>(\w+)\n",  # ChatML
        r"<\|start_header_id\|>(\w+)<\|end_header_id\|>",  # Llama 3
        r"<start_of_turn>(\w+)\n",  # Gemma
        r"<\|(system|user|assistant)\|>",  # Zephyr, Phi
        r"(?:\[INST\]\s*(?=<<SYS>>))?(\[/?INST\]|<</?SYS>>)",  # Llama 2, Mistral
        r"### ?(System|User|Human|Assistant):",  # Guanaco, Orca
        r"### ?(Instruction|Response):",  # Alpaca
        TRANSCRIPT_TURN.pattern,  # Anthropic
    )
]
OPENING = re.compile(
    r"\A(<s>|<bos>|<\|begin_of_text\|>|\s)*(Below is an instruction that describes a task[^\n#]{0,200}\s*)?"
)
ENDINGS = (
    "</s>",
    "<s>",
    "<eos>",
    "<end_of_turn>",
    *(f"<|{each}|>" for each in ("im_end", "eot_id", "end", "endoftext", "end_of_text")),
)
ALPACA_INPUT = re.compile(r"\s*### ?Input:\s*")


def _said(text: str) -> str:
    text = text.strip()
    while text.endswith(ENDINGS):
        text = text[: text.rindex("<")].rstrip()
    return text


def written_turns(text: str) -> list[Turn] | None:
    """The turns, or `None` unless all of the text is one conversation whose speakers take turns."""
    text = OPENING.sub("", text)
    opening = next((each for each in TURN_OPENINGS if each.match(text)), None)
    if opening is None:
        return None
    _, *parts = opening.split(text)
    turns = []
    for speaker, said in zip(parts[::2], parts[1::2], strict=True):
        said = ALPACA_INPUT.sub("\n\n", said, count=1) if speaker == "Instruction" else said
        turns.append(Turn(ROLES.get(speaker.lower(), speaker), _said(said)))
    roles = [turn.role for turn in turns[turns[0].role == "system" :]]
    takes_turns = all(role == ("user", "assistant")[number % 2] for number, role in enumerate(roles))
    return turns if takes_turns and len(roles) > 1 else None
