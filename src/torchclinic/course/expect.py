"""Show an error that a lesson provokes on purpose, and fail when it does not come."""

import re
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torchclinic._core.packages import require
from torchclinic._core.patching import swapped
from torchclinic.report import ClinicError

_WIDTH = 100


@dataclass
class Caught:
    """The whole message of the error. The exception is let go: its traceback would hold tensors."""

    message: str = ""


@contextmanager
def expect_error(kind: type[BaseException], match: str, *, lines: int = 6) -> Iterator[Caught]:
    """Print the first `lines` lines of the error that the block raises, and carry on.

    The block must raise `kind`, with a message in which the regular expression `match` is found.
    Any other error propagates, and no error at all is an `AssertionError`.

    >>> with expect_error(ZeroDivisionError, "by zero"):
    ...     1 / 0
    ZeroDivisionError: division by zero
    """
    caught = Caught()
    try:
        yield caught
    except kind as error:
        if not re.search(match, str(error)):
            error.add_note(f"The lesson expected a message that matches {match!r}.")
            raise
        caught.message = str(error)
        print(_abridge(f"{type(error).__name__}: {error}", lines))
    else:
        raise AssertionError(
            f"The lesson expected {kind.__name__} ({match!r}), but the block ran without an "
            "error. If you changed or repeated a cell, restart the kernel and run from the top."
        )


def _abridge(message: str, limit: int) -> str:
    """Wrap `message`, sharing the room between its lines so that one long list hides no other."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", message).expandtabs(4)
    paragraphs = [line.rstrip() for line in plain.splitlines() if line.strip()]
    shown: list[str] = []
    for index, paragraph in enumerate(paragraphs):
        if len(shown) >= limit:
            return "\n".join([*shown, "[...]"])
        share = max(1, (limit - len(shown)) // (len(paragraphs) - index))
        shown += textwrap.wrap(paragraph, _WIDTH, subsequent_indent="    ", max_lines=share)
    return "\n".join(shown)


def run_failing_cell(code: str) -> None:
    """Run `code` as a notebook cell that must fail, and print just the last line of its traceback.

    IPython handles the error itself, and so keeps whatever it keeps after any failed cell.
    """
    shell = require("IPython", "Running a cell").get_ipython()
    if shell is None:
        raise ClinicError("There is no notebook here to run a cell in. Call this from IPython.")
    with swapped(shell, "_showtraceback", lambda *_: None):
        error = shell.run_cell(code).error_in_exec
    if error is None:
        raise AssertionError(f"The lesson expected {code!r} to fail, but it ran without an error.")
    print(_abridge(f"{type(error).__name__}: {error}", 3))
