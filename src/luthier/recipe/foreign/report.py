"""What the user is told about a translated config: one refusal for all that Luthier lacks, or else the notes."""

import re

from luthier.recipe.foreign.translation import REMOVE, Translation, is_off

SECRET = re.compile(r"(_key|hub_token|auth_token|access_token|hf_token|password|secret|webhook_url)$")


def require_supported(config: Translation) -> None:
    refusals = []
    for part in config.with_parts():
        for key in part.unread():
            if (feature := part.rules.feature(key)) and not is_off(part.source[key]):
                refusals.append(part.refuse(key, f"Luthier has no {feature}.", REMOVE))
        refusals += part.refusals
    if refusals:
        first, *others = {str(refusal): refusal for refusal in refusals}.values()
        raise first.with_others(others) from None


def notes(config: Translation) -> list[str]:
    """What the user is told of keys that are not applied. Their values might be secrets, and are left out."""
    remarks, idle, unknown = [], [], []
    for part in config.with_parts():
        remarks += part.remarks
        for key in part.unread():
            name, value = part.prefix + key, part.source[key]
            if SECRET.search(key):
                if not is_off(value) and value is not True:
                    remarks.append(f"{name} is not read or stored. Put secrets in the environment or in .env.")
            elif part.rules.feature(key):
                continue  # It is off, or the config would have been refused.
            elif difference := part.rules.difference(key):
                if not is_off(value):
                    remarks.append(f"{name} is not applied: {difference}.")
            elif part.rules.is_idle(key):
                idle.append(name)
            else:
                unknown.append(name)
    if unknown:
        remarks.insert(
            0,
            f"Luthier does not know these keys, and trains without them: {', '.join(unknown)}. "
            "If they change the job in their own tool, this run differs from it.",
        )
    if idle:
        remarks.append(f"These keys have no effect here: {', '.join(idle)}.")
    return list(dict.fromkeys(remarks))
