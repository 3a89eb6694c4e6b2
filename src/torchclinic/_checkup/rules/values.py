"""Rules about NaN and infinity. Each looks at the whole run, and the first that fits is given."""

from collections.abc import Iterator
from itertools import islice

from torchclinic._checkup.operators import Origin
from torchclinic._checkup.recorder import Recorder
from torchclinic.report import Finding


def non_finite(what: str, origin: Origin | None) -> Finding:
    return Finding(
        "non-finite",
        "error",
        f"{what} It began in {origin.words}." if origin else what,
        "Check the data for NaN, keep `log`, `sqrt` and division away from zero, and if the values "
        "grew step by step, lower the learning rate.",
        (origin.layer,) if origin and origin.layer else (),
    )


def _ruined_weights(seen: Recorder) -> Finding | None:
    if seen.ruin is None:
        return None
    step, name, origin = seen.ruin
    return non_finite(f"Step {step} left NaN or infinity in `{name}`.", origin)


def _skipped_steps(seen: Recorder) -> Finding | None:
    if seen.bad_gradient is None:
        return None
    name, origin = seen.bad_gradient
    # A GradScaler overflows in backward, or as it multiplies the loss. Never in the model.
    if origin and "backward pass" not in origin.words and "`mul`, outside" not in origin.words:
        return None
    return Finding(
        "steps-skipped",
        "warning",
        f"The gradient of `{name}` was NaN or infinite, but the weights were spared."
        + (f" It began in {origin.words}." if origin else ""),
        "A GradScaler does that in its first steps. If it goes on, look there.",
        (name,),
    )


def _bad_gradient(seen: Recorder) -> Finding | None:
    if seen.bad_gradient is None:
        return None
    name, origin = seen.bad_gradient
    return non_finite(f"The gradient of `{name}` was NaN or infinite.", origin)


def _bad_loss(seen: Recorder) -> Finding | None:
    if seen.bad_loss is None:
        return None
    return non_finite("The step returned NaN or infinity.", seen.bad_loss)


RULES = (_ruined_weights, _skipped_steps, _bad_gradient, _bad_loss)


def of_values(seen: Recorder) -> Iterator[Finding]:
    return islice(filter(None, (rule(seen) for rule in RULES)), 1)
