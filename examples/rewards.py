"""A reward function for --objective grpo. It would run in TRL as it is."""


def brief(completions: list[str], **others: object) -> list[float]:
    """Full marks for a finished sentence of up to twelve words, and fewer for a longer one."""
    return [text.strip().endswith((".", "?", "!")) * min(1.0, 12 / max(1, len(text.split()))) for text in completions]
