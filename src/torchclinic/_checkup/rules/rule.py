"""The form of a rule, and how rules are applied to parameters or layers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from torchclinic._text import counted
from torchclinic.report import Finding, Severity

Facts = TypeVar("Facts")


@dataclass(frozen=True)
class Rule(Generic[Facts]):
    """`test` gets the facts of one parameter or layer. `{}` in `message` is how many it fits.

    Each gets only the first rule that fits it, and any that is `additional`.
    """

    code: str
    severity: Severity
    test: Callable[[Facts], object]
    message: str
    fix: str
    additional: bool = False


def judge(rules: Sequence[Rule[Facts]], facts: Mapping[str, Facts], noun: str) -> Iterator[Finding]:
    explained: set[str] = set()
    for rule in rules:
        open_cases = [name for name in facts if rule.additional or name not in explained]
        if names := tuple(name for name in open_cases if rule.test(facts[name])):
            explained.update(() if rule.additional else names)
            message = rule.message.format(counted(len(names), noun))
            yield Finding(rule.code, rule.severity, message, rule.fix, names)
