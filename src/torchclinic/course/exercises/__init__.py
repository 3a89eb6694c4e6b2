"""Check, hint at and explain the exercises. Chapter NN keeps its own in the module `chNN`."""

import ast
import importlib
import inspect
import pkgutil
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torchclinic.course.exercises.grading import Exercise, Outcome, grade
from torchclinic.report import ClinicError

if TYPE_CHECKING:
    from IPython.display import Markdown

_hints_seen: Counter[str] = Counter()


def chapters() -> list[str]:
    """The numbers of the chapters that have exercises, such as "01"."""
    modules = (module.name for module in pkgutil.iter_modules(__path__))
    return sorted(name.removeprefix("ch") for name in modules if name.startswith("ch"))


def of_chapter(chapter: str) -> dict[str, Exercise]:
    """A chapter's exercises by number, such as "01.2"."""
    module = importlib.import_module(f"{__name__}.ch{chapter}")
    return {f"{chapter}.{n}": exercise for n, exercise in enumerate(module.EXERCISES, start=1)}


def find(number: str) -> Exercise:
    chapter, _, position = str(number).partition(".")
    chapter = chapter.zfill(2)
    if chapter not in chapters():
        raise ClinicError(
            f'There is no exercise {number!r}. Give a chapter and a number, as in "01.2". '
            f"The chapters with exercises are {', '.join(chapters())}."
        )
    exercises = of_chapter(chapter)
    if f"{chapter}.{position}" not in exercises:
        raise ClinicError(f"There is no exercise {number!r}. Use one of {', '.join(exercises)}.")
    return exercises[f"{chapter}.{position}"]


def check(number: str, answer: Callable[..., Any]) -> Outcome:
    """Run `answer` on several inputs, and say whether it is right or what is probably wrong."""
    return grade(number, find(number), answer)


def hint(number: str, level: int | None = None) -> "Markdown":
    """The next hint, each more telling than the last, or the hint numbered `level`."""
    exercise = find(number)
    count = len(exercise.hints)
    if level is None:
        _hints_seen[exercise.title] += 1
        level = min(_hints_seen[exercise.title], count)
    if level not in range(1, count + 1):
        raise ClinicError(f"Exercise {number} has no hint {level!r}. Ask for 1 to {count}.")
    return _markdown(f"**Hint {level} of {count}.** {exercise.hints[level - 1]}")


def solution(number: str) -> "Markdown":
    """One right answer, and why it works."""
    exercise = find(number)
    code = _without_annotations(inspect.getsource(exercise.solution))
    return _markdown(f"**{exercise.title}**\n\n```python\n{code}```\n\n{exercise.explanation}")


def _without_annotations(source: str) -> str:
    """The notebooks' code has none, and they would need imports that the learner has not made."""
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    lines = source.splitlines(keepends=True)
    for function in sorted(functions, key=lambda node: node.lineno, reverse=True):
        names = ", ".join(argument.arg for argument in function.args.args)
        header = f"{' ' * function.col_offset}def {function.name}({names}):\n"
        lines[function.lineno - 1 : function.body[0].lineno - 1] = [header]
    return "".join(lines)


def _markdown(text: str) -> "Markdown":
    from IPython.display import Markdown

    class Readable(Markdown):
        def __repr__(self) -> str:
            return text

    return Readable(text)
