"""A program written against the last release, whose names the JSON file lists, keeps working."""

import json
from pathlib import Path

import pytest
from list_public_names import public_names

RELEASED = json.loads(Path(__file__).with_name("public_names.json").read_text("utf-8"))


def still_accepts(now, then):
    """Old arguments keep their places, names and defaults, and any new one is optional."""
    ordered = [each for each in then if not each.startswith("*")]
    return (
        now[: len(ordered)] == ordered
        and set(then) <= set(now)
        and all("=" in each for each in now if each not in then)
    )


def test_no_name_argument_or_flag_has_gone_or_changed():
    now = public_names()
    assert [
        n for n, then in RELEASED.items() if n not in now or not still_accepts(now[n], then)
    ] == []


@pytest.mark.parametrize(
    ("now", "is_fine"),
    [
        (["a", "b=1", "*new=0", "*c=2"], True),
        (["a", "new=0", "b=1", "*c=2"], False),
        (["a", "b=1", "*c=3"], False),
        (["a", "b=1", "*c=2", "*needed"], False),
    ],
)
def test_what_counts_as_a_break(now, is_fine):
    assert still_accepts(now, ["a", "b=1", "*c=2"]) == is_fine
