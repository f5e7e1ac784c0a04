"""What a release offered keeps working. Running support/surface.py at each release made its file in golden/surfaces."""

import json
from pathlib import Path

import pytest

from instar_protocol.messages import FORMAT
from surface import surface

RELEASES = sorted((Path(__file__).parents[1] / "golden" / "surfaces").glob("*.json"))


def split(parameters):
    """Those that a caller can give by position, and the others."""
    end = next((index for index, each in enumerate(parameters) if each.startswith("*")), len(parameters))
    return parameters[:end], set(parameters[end:]) - {"*"}


def takes_the_same_calls(old, new):
    """New parameters need defaults, and must not take an old one's position."""
    if old is None or new is None:
        return old == new
    old = [f"format={FORMAT}" if each.startswith("format=") else each for each in old]  # a new message's is today's
    old_positional, old_others = split(old)
    new_positional, new_others = split(new)
    added = set(new) - set(old)
    return (
        new_positional[: len(old_positional)] == old_positional
        and old_others <= new_others | set(new_positional)
        and all("=" in each or each.startswith("*") for each in added)
    )


def takes_the_same_words(old, new):
    """A command may gain optional arguments, and its last may come to take several."""
    if isinstance(old, dict):  # a flag, which may become optional
        return new in (old, old | {"required": False})
    widened = {(kind, wider) for kind in ("one", "one?", "...", "...?") for wider in (kind, kind + "?", "...?")}
    widened.add(("one", "..."))
    return (
        len(old) <= len(new)
        and all(pair in widened for pair in zip(old, new, strict=False))
        and all(each.endswith("?") for each in new[len(old) :])
    )


def takes_the_same_values(old, new):
    """A key may gain types and choices, and keeps its default."""

    def forms(schema):
        for form in schema.get("anyOf", [schema]):
            yield from form.get("enum", [{key: value for key, value in form.items() if key != "default"}])

    return old.get("default") == new.get("default") and all(form in list(forms(new)) for form in forms(old))


RULES = {"names": takes_the_same_calls, "commands": takes_the_same_words, "config": takes_the_same_values}


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_each_released_name_command_flag_and_config_key_still_works(release):
    today = json.loads(json.dumps(surface()))
    broken = []
    for entry, old in json.loads(release.read_text()).items():
        kind, _, key = entry.partition(" ")
        if key not in today[kind]:
            broken.append(f"{entry} is gone")
        elif not RULES[kind](old, today[kind][key]):
            broken.append(f"{entry} was {old}, and is {today[kind][key]}")
    assert not broken


@pytest.mark.parametrize(
    ("kind", "old", "new", "works"),
    [
        ("names", ["a", "*", "b=1"], ["a", "c=2", "*", "d=3", "b=1"], True),
        ("names", ["a", "*", "b=1"], ["a", "b=1"], True),
        ("names", ["a", "b=1"], ["a", "*", "b=1"], False),
        ("names", ["a", "b=1"], ["a", "c=2", "b=1"], False),
        ("names", ["a", "*", "b=1"], ["a", "*", "b=2"], False),
        ("names", ["a"], ["a", "*", "b"], False),
        ("names", ["a"], ["async", "a"], False),
        ("names", None, ["self"], False),
        ("commands", ["one"], ["...", "one?"], True),
        ("commands", ["one"], ["one", "one"], False),
        ("commands", {"required": True}, {"required": False}, True),
        ("commands", {"required": False}, {"required": True}, False),
        ("commands", ["one", "...?"], ["one", "one?"], False),
        ("config", {"enum": ["a"], "default": "a"}, {"enum": ["a", "b"], "default": "a"}, True),
        ("config", {"enum": ["a", "b"], "default": "a"}, {"enum": ["a"], "default": "a"}, False),
        ("config", {"type": "integer"}, {"anyOf": [{"type": "integer"}, {"enum": ["auto"]}]}, True),
        ("config", {"type": "integer"}, {"type": "integer", "minimum": 1}, False),
        ("config", {"type": "integer", "default": 1}, {"type": "integer", "default": 2}, False),
    ],
)
def test_the_rules_tell_an_addition_from_a_break(kind, old, new, works):
    assert RULES[kind](old, new) == works
