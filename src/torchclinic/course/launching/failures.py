"""Carry a rank's error to the notebook, with the lines at which it happened."""

import ast
import pickle
import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from types import TracebackType

from torchclinic._core.source_lines import Line, is_library
from torchclinic.course.launching.pickling import dumps
from torchclinic.report import ClinicError

# What a rank says when the cause is in another rank.
_ECHO = re.compile("by peer|pair closure|Broken pipe|Read error|ECONNRESET|EOF")


@dataclass(frozen=True)
class Failure:
    error: BaseException
    frames: list[tuple[str, int, str]]  # file, line and function

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        frames = [
            (frame.f_code.co_filename, line or 1, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        return cls(error if _can_travel(error) else RuntimeError(_summary(error)), frames[1:])

    @property
    def is_echo(self) -> bool:
        return isinstance(self.error, RuntimeError) and bool(_ECHO.search(str(self.error)))

    @property
    def own_line(self) -> str:
        """The innermost line that the learner wrote. Only the notebook has a cell's source."""
        lines = [Line(f, n).source for f, n, _ in self.frames if not is_library(f)]
        return lines[-1] if lines else ""


def _summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _can_travel(error: BaseException) -> bool:
    if isinstance(error, SystemExit | KeyboardInterrupt):  # they would end the notebook's run
        return False
    try:
        return str(pickle.loads(dumps(error))) == str(error)
    except Exception:
        return False


def unsendable(rank: int, error: Exception) -> ClinicError:
    return ClinicError(
        f"Rank {rank}'s result cannot be copied back ({_summary(error)}). Return numbers, plain "
        "tensors or a plain model, such as `ddp.module`, and nothing that needs the process group."
    )


def first_cause(failures: Mapping[int, Failure]) -> BaseException:
    """The error of the lowest rank that did not merely lose another, with its traceback."""
    rank = min(failures, key=lambda rank: (failures[rank].is_echo, rank))
    failure, rebuilt = failures[rank], None
    for file, line, function in reversed(failure.frames):
        rebuilt = _entry(file, line, function, rebuilt)
    failure.error.add_note(f"This happened on rank {rank}.")
    return failure.error.with_traceback(rebuilt)


def _entry(file: str, line: int, function: str, inner: TracebackType | None) -> TracebackType:
    """A traceback needs real frames, so this runs code that claims to be at that line."""
    tree = ast.parse("raise ValueError")
    for node in ast.walk(tree):
        if isinstance(node, ast.stmt | ast.expr):
            # With no columns, nothing underlines a wrong part of the real line.
            node.lineno = node.end_lineno = line
            node.col_offset = node.end_col_offset = -1
    try:
        exec(compile(tree, file, "exec").replace(co_name=function), {})
    except ValueError as error:
        made = error.__traceback__ and error.__traceback__.tb_next
    assert made
    return TracebackType(inner, made.tb_frame, made.tb_lasti, line)
