"""A program that was written against a release keeps working."""

import json
import shutil
from pathlib import Path

import pytest
import surface

RELEASE = Path(__file__).parent / "af594e7"
SECOND_RELEASE = RELEASE.with_name("1f5a75e")
RELEASED, RELEASED_SECOND, RELEASED_THIRD = (
    json.loads((each / "surface.json").read_text()) for each in (RELEASE, SECOND_RELEASE, RELEASE.with_name("0.3.0"))
)
NOW_REPEATABLE = ("/--prompt/many was False, and is True", "/--answer/many was False, and is True")
"""The changelog has the upgrade step."""


def differences(released, now, place=""):
    """What has gone or changed. Additions do not count."""
    if isinstance(released, dict) and isinstance(now, dict):
        for key, value in released.items():
            yield from differences(value, now[key], f"{place}/{key}") if key in now else [f"{place}/{key} is gone"]
    elif isinstance(released, list) and isinstance(now, list) and len(released) == len(now):
        for index, pair in enumerate(zip(released, now, strict=True)):
            yield from differences(*pair, f"{place}/{index}")
    elif now != (pytest.approx(released, rel=1e-3) if isinstance(released, float) else released):
        yield f"{place} was {released!r}, and is {now!r}"


def test_only_removals_and_changes_count():
    released = {"kept": 1.0, "gone": 1, "changed": [{"type": "text"}]}
    now = {"kept": 1.0001, "new": 1, "changed": [{"type": "number"}]}
    assert list(differences(released, now)) == ["/gone is gone", "/changed/0/type was 'text', and is 'number'"]


@pytest.mark.parametrize("released", [RELEASED, RELEASED_SECOND, RELEASED_THIRD], ids=["0.1", "0.2", "0.3"])
def test_verbs_flags_and_recipe_keys(released):
    now = surface.declarations()
    assert not [each for each in differences(released["declarations"], now) if not each.endswith(NOW_REPEATABLE)]
    for name, parameters in released["declarations"]["commands"].items():
        added = [facts for spelling, facts in now["commands"][name].items() if spelling not in parameters]
        assert not any(facts["required"] for facts in added), name
    for name, parameters in released["declarations"]["python"].items():
        added = [facts for key, facts in now["python"][name].items() if key not in parameters and facts is not True]
        assert not any(facts["default"] == "required" for facts in added), name


def test_json_keys_events_statuses_and_figures():
    assert not list(differences(RELEASED["behaviour"], surface.behaviour(RELEASE)))


def test_json_keys_of_the_second_release():
    assert not list(differences(RELEASED_SECOND["behaviour"], surface.later_behaviour(SECOND_RELEASE)))


def test_routes(tmp_path):
    shutil.copytree(RELEASE / "runs/lora", "run")
    assert surface.routes(tmp_path) == RELEASED["routes"]
