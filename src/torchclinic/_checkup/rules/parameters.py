"""Rules about a parameter that does not learn as it should."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torchclinic._checkup.recorder import Life, Recorder
from torchclinic._checkup.rules.rule import Rule, judge
from torchclinic._core.optimizers import held
from torchclinic.report import Finding


@dataclass(frozen=True)
class Parameter:
    life: Life
    is_matrix: bool
    lr: float
    warming_up: bool
    model_got_gradient: bool
    others_moved: bool  # any that the same optimizer holds
    overflowed: bool  # a GradScaler may then rightly have skipped the steps

    @property
    def untouched(self) -> bool:
        """One that moves with no gradient is moved by hand, as an average of a model is."""
        return not self.life.got_gradient and not self.life.moved

    @property
    def due(self) -> bool:
        return self.life.got_gradient and not self.overflowed

    @property
    def stepped(self) -> bool:
        return self.due and self.life.stepped

    @property
    def stuck(self) -> bool:
        return self.stepped and not self.life.moved


RULES: tuple[Rule[Parameter], ...] = (
    Rule(
        "no-backward",
        "error",
        lambda p: p.untouched and not p.model_got_gradient,
        "No gradient reached any of the model's {}.",
        "Call `loss.backward()` in the step, on a loss computed by this very model.",
    ),
    Rule(
        "no-gradient",
        "error",
        lambda p: p.untouched and p.life.read,
        "`forward` uses {} that no gradient reaches.",
        "Look for `detach()`, `.data`, `no_grad` or `argmax` between them and the loss, or an "
        "output that the loss ignores. If they should not learn, use `requires_grad_(False)`.",
    ),
    Rule(
        "unused-parameters",
        "warning",
        lambda p: p.untouched,
        "`forward` did not use {}.",
        "That is fine for a branch that other batches take. Otherwise call the layer, or remove "
        "it.",
    ),
    Rule(
        "gradients-not-cleared",
        "error",
        lambda p: p.life.reused_gradient,
        "The gradients of {} are never cleared, so each update also repeats all earlier ones.",
        "Call `optimizer.zero_grad()` once for each `optimizer.step()`.",
    ),
    Rule(
        "zero-gradient",
        "error",
        # A bias before a normalisation rightly has no gradient to speak of.
        lambda p: (
            p.stepped and not p.life.got_signal and p.lr and (p.is_matrix or not p.others_moved)
        ),
        "The gradient was exactly zero, in every step, for {}.",
        "Look for weights that all start at zero, dead ReLUs, `round` or `sign`, or a softmax "
        "over one output.",
    ),
    Rule(
        "no-optimizer-step",
        "error",
        lambda p: p.due and not p.life.stepped and not p.life.moved,
        "Gradients were computed for {}, but their optimizer's `step()` was never called.",
        "Call it in the step. With accumulation, `step` must run all the micro-batches.",
    ),
    Rule(
        "cleared-before-step",
        "error",
        lambda p: p.stepped and p.life.got_signal and not p.life.stepped_with_signal,
        "The gradients of {} were gone by the time of the optimizer's `step()`.",
        "Keep the order `zero_grad()`, `backward()`, `step()`.",
    ),
    Rule(
        "barely-moving",
        "warning",
        lambda p: p.stuck and (p.warming_up or (p.lr and p.others_moved)),
        "These steps did not move {}. That is normal early in a warm-up, or before a "
        "normalisation.",
        "Check again later in the schedule.",
    ),
    Rule(
        "zero-lr",
        "error",
        lambda p: p.stuck and not p.lr,
        "The learning rate is 0 for {}.",
        "Set `lr`, or see whether the schedule has ended.",
    ),
    Rule(
        "not-moving",
        "error",
        lambda p: p.stuck,
        "Not one of {} moved, although they have gradients. The updates are lost in rounding.",
        "Raise the learning rate, and keep the weights in float32.",
    ),
)


def of_parameters(seen: Recorder, already_named: set[str], *, scheduled: bool) -> Iterator[Finding]:
    """`scheduled` is whether a scheduler advanced in these steps."""
    homes: dict[int, tuple[dict[str, Any], bool]] = {}
    for optimizer in seen.optimizers:
        any_moved = any(seen.lives[id(p)].moved for p in held(optimizer))
        homes |= {id(p): (g, any_moved) for g in optimizer.param_groups for p in g["params"]}
    trainable = {name: p for name, p in seen.named.items() if seen.lives[id(p)].trainable}
    any_gradient = any(seen.lives[id(p)].got_gradient for p in trainable.values())

    facts = {}
    for name, parameter in trainable.items():
        if name in already_named or id(parameter) not in homes:
            continue
        life, (group, any_moved) = seen.lives[id(parameter)], homes[id(parameter)]
        rates = life.rates or [0.0]
        is_low = rates[-1] > rates[0] or rates[-1] < float(group.get("initial_lr", 0)) / 100
        facts[name] = Parameter(
            life,
            is_matrix=parameter.ndim > 1,
            lr=rates[-1],
            warming_up=is_low and (any(rates) or not scheduled),
            model_got_gradient=any_gradient,
            others_moved=any_moved,
            overflowed=seen.bad_gradient is not None,
        )
    return judge(RULES, facts, "parameter")
