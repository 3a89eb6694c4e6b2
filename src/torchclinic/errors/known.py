"""The form of one entry in the catalogue of errors."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from torchclinic.report import Finding

Section = tuple[str, str]  # a chapter's number, and one of its headings

SHAPES = ("07", "2. Trace the shapes")
SEQUENCES = ("07", "3. The mismatch that raises nothing")
TYPES = ("07", "4. Types and devices")
AUTOGRAD = ("07", "5. Errors from autograd")
BATCH_OF_ONE = ("07", "6. A batch of one")
GPU = ("07", "7. Errors from the GPU")

SHAPE = r"\[[\d, ]{0,80}\]"


@dataclass(frozen=True)
class Sighting:
    """`parts` are the pattern's named groups, and `trail` is what came before the message."""

    parts: dict[str, str]
    message: str
    trail: str

    def number(self, name: str) -> int:
        return int(self.parts[name][:30])


@dataclass(frozen=True)
class Known:
    """`cause` and `fix` are filled in from the groups of the first pattern that matches.

    `detail` adds a sentence that the numbers justify. `when` is a pattern that the traceback must
    hold. An entry that is `additional` is reported beside the first match, not in its place.
    """

    code: str
    patterns: str | tuple[str, ...]
    cause: str
    fix: str
    section: Section
    detail: Callable[[Sighting], str] | None = None
    when: str = ""
    additional: bool = False

    def finding(self, message: str, trail: str) -> Finding | None:
        patterns = (self.patterns,) if isinstance(self.patterns, str) else self.patterns
        match = next(filter(None, (re.search(pattern, message) for pattern in patterns)), None)
        if match is None or not re.search(self.when, trail):
            return None
        parts = match.groupdict("")
        detail = self.detail(Sighting(parts, message, trail)) if self.detail else ""
        chapter, heading = self.section
        return Finding(
            self.code,
            "error",
            f"{self.cause.format_map(parts)} {detail}".strip(),
            f'{self.fix.format_map(parts)} See chapter {chapter}, "{heading}".',
        )
