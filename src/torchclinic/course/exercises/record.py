"""Which exercises a learner has passed: an empty file for each, beside the notebooks."""

from contextlib import suppress
from pathlib import Path

_FOLDER = Path(".passed")


def note_pass(number: str) -> None:
    with suppress(OSError):  # a read-only folder is no reason to fail a right answer
        _FOLDER.mkdir(exist_ok=True)
        (_FOLDER / number).touch()


def has_passed(number: str) -> bool:
    return (_FOLDER / number).exists()
