"""Find the errors in an exception or a log, and look each one up."""

import re
import traceback
from collections.abc import Iterator

from torchclinic.errors import dtypes_and_devices, files, gradients, memory_and_cuda, shapes
from torchclinic.report import ClinicError, Finding, Report

CATALOGUE = (
    *memory_and_cuda.ENTRIES,
    *files.ENTRIES,
    *gradients.ENTRIES,
    *shapes.ENTRIES,
    *dtypes_and_devices.ENTRIES,
)

# Whatever a logger or a launcher puts in front is allowed, but not a line of source code.
_HEADLINE = re.compile(
    r"(?m)^(?:(?!\b(?:except|raise)\b).){0,200}?\b\w{0,60}(Error|Exception|Warning): "
)
_PASSED_ON = re.compile(
    r"Caught \w+ in (?:DataLoader|replica)|ChildFailedError|Failed to run torchi"
)
_LONGEST = 200_000


def explain(exception_or_text: BaseException | str) -> Report:
    """The cause, the next step and the chapter, for an exception or for each error in a text.

    An error that it does not know gets the warning `unknown-error`, never a guess.

    >>> text = "mat1 and mat2 shapes cannot be multiplied (8x400 and 256x10)"
    >>> explain(text).findings[0].message
    'A Linear layer, or a matrix product, takes 256 features and was given 400.'
    """
    if isinstance(exception_or_text, BaseException):
        findings = _of_exception(exception_or_text)
    elif isinstance(exception_or_text, str) and exception_or_text.strip():
        findings = list(_of_text(exception_or_text))
    else:
        raise ClinicError(
            "There is nothing to explain. Pass an exception, or the text of an error or a log."
        )
    return Report(dict.fromkeys(findings), title="Explanation")


def _of_exception(error: BaseException) -> list[Finding]:
    chain = [error]
    for link in chain:
        message = "".join(traceback.format_exception_only(link))
        if found := _look_up(message, "".join(traceback.format_tb(link.__traceback__))):
            return found
        inner = (link.__cause__, *getattr(link, "exceptions", ()))
        chain += [other for other in inner if other is not None and other not in chain]
    return [_unknown("".join(traceback.format_exception_only(error)))]


def _of_text(text: str) -> Iterator[Finding]:
    text = re.sub(r"\x1b\[[0-9;]*[a-zA-Z]", "", text).replace("\r", "\n")
    text = re.sub(r"(?m)^\[rank\d+\]:", "", text)
    headlines = list(_HEADLINE.finditer(text))
    starts = [0, *(headline.start() for headline in headlines), len(text)]
    said_something = False
    for index, headline in enumerate(headlines):
        before, start, end = starts[index : index + 3]
        message = text[start:end].partition("Traceback (most recent call last)")[0]
        trail = text[before:start][-_LONGEST:]
        if found := _look_up(message, trail):
            yield from found
        elif headline[1] != "Warning" and not _PASSED_ON.search(message):
            yield _unknown(message)
        else:
            continue
        said_something = True
    if not said_something:
        yield from _look_up(text[-_LONGEST:], text[-_LONGEST:]) or [_unknown("")]


def _look_up(message: str, trail: str) -> list[Finding]:
    message = " ".join(message[:_LONGEST].split())  # pasted text is often wrapped
    found: list[Finding] = []
    for entry in CATALOGUE:
        if (entry.additional or not found) and (finding := entry.finding(message, trail)):
            found.append(finding)
    return found


def _unknown(message: str) -> Finding:
    first_line = message.strip().partition("\n")[0][:200]
    return Finding(
        "unknown-error",
        "warning",
        f"Torch Clinic does not know this error: {first_line}"
        if first_line
        else "This text holds no error that Torch Clinic knows.",
        "Find the last line of the traceback that is your own code, and print the shape, dtype and "
        "device of each tensor on it. Chapter 07 shows how.",
    )
