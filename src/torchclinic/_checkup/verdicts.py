"""Turn what was seen into findings."""

from collections import defaultdict
from collections.abc import Iterator

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils.prune import BasePruningMethod

from torchclinic._checkup.operators import Origin
from torchclinic._checkup.watching import Life, Watch
from torchclinic._optimizers import held
from torchclinic._text import counted
from torchclinic.report import Finding, Severity

# Each message follows a count of parameters or layers.
_WORDS: dict[str, tuple[Severity, str, str]] = {
    "no-backward": (
        "error",
        "No gradient reached any of the model's {}.",
        "Call `loss.backward()` in the step, on a loss computed by this very model.",
    ),
    "no-gradient": (
        "error",
        "`forward` uses {} that no gradient reaches.",
        "Look for `detach()`, `.data`, `no_grad` or `argmax` between them and the loss, or an "
        "output that the loss ignores. If they should not learn, use `requires_grad_(False)`.",
    ),
    "unused-parameters": (
        "warning",
        "`forward` did not use {}.",
        "That is fine for a branch that other batches take. Otherwise call the layer, or remove "
        "it.",
    ),
    "zero-gradient": (
        "error",
        "The gradient was exactly zero, in every step, for {}.",
        "Look for weights that all start at zero, dead ReLUs, `round` or `sign`, or a softmax "
        "over one output.",
    ),
    "no-optimizer-step": (
        "error",
        "Gradients were computed for {}, but their optimizer's `step()` was never called.",
        "Call it in the step. With accumulation, `step` must run all the micro-batches.",
    ),
    "cleared-before-step": (
        "error",
        "The gradients of {} were gone by the time of the optimizer's `step()`.",
        "Keep the order `zero_grad()`, `backward()`, `step()`.",
    ),
    "gradients-not-cleared": (
        "error",
        "The gradients of {} are never cleared, so each update also repeats all earlier ones.",
        "Call `optimizer.zero_grad()` once for each `optimizer.step()`.",
    ),
    "zero-lr": (
        "error",
        "The learning rate is 0 for {}.",
        "Set `lr`, or see whether the schedule has ended.",
    ),
    "not-moving": (
        "error",
        "Not one of {} moved, although they have gradients. The updates are lost in rounding.",
        "Raise the learning rate, and keep the weights in float32.",
    ),
    "barely-moving": (
        "warning",
        "These steps did not move {}. That is normal early in a warm-up, or before a "
        "normalisation.",
        "Check again later in the schedule.",
    ),
    "training-in-eval-mode": (
        "error",
        "The model trains in eval mode, which switches off {} of BatchNorm or Dropout.",
        "Call `model.train()` before training, and again after each validation.",
    ),
    "layers-in-eval-mode": (
        "warning",
        "Training runs with {} of BatchNorm or Dropout in eval mode.",
        "That can be deliberate in fine-tuning. If not, call `model.train()`.",
    ),
    "scoring-in-train-mode": (
        "warning",
        "Under `no_grad`, {} of BatchNorm or Dropout ran in training mode.",
        "If that is validation, call `model.eval()` first.",
    ),
    "frozen-statistics-move": (
        "warning",
        "BatchNorm is frozen in {}, but in training mode, so its running statistics still change.",
        "To freeze those too, call `.eval()` on the layers after each `model.train()`.",
    ),
    "pruning-hooks": (
        "warning",
        "Pruning masks are still on {}. They keep zeros at zero, and cost time and memory.",
        "Call `prune.remove` when fine-tuning is over, before you save or time the model.",
    ),
}


def _findings(groups: dict[str, list[str]], noun: str) -> Iterator[Finding]:
    for code, (severity, message, fix) in _WORDS.items():
        if names := groups.get(code):
            yield Finding(
                code, severity, message.format(counted(len(names), noun)), fix, tuple(names)
            )


def of_parameters(watch: Watch, already_named: set[str], *, scheduled: bool) -> Iterator[Finding]:
    """`scheduled` is whether a scheduler advanced in these steps."""
    lives = {name: watch.lives[id(p)] for name, p in watch.named.items()}
    lives = {name: life for name, life in lives.items() if life.trainable}
    groups: dict[str, list[str]] = defaultdict(list)
    group_of = {
        id(p): g for each in watch.optimizers for g in each.param_groups for p in g["params"]
    }
    any_moved = {
        id(p): moved
        for each in watch.optimizers
        for moved in [any(watch.lives[id(p)].moved for p in held(each))]
        for p in held(each)
    }
    any_gradient = any(life.got_gradient for life in lives.values())
    for name, life in lives.items():
        parameter = watch.named[name]
        if name in already_named or id(parameter) not in group_of:
            continue
        if not any_gradient and not life.moved:
            groups["no-backward"].append(name)
        elif life.reused_gradient:
            groups["gradients-not-cleared"].append(name)
        elif not life.got_gradient and not life.moved:
            groups["no-gradient" if life.read else "unused-parameters"].append(name)
        elif watch.bad_gradient is None:  # or a GradScaler may rightly have skipped the steps
            rates = watch.rates[id(parameter)] or [0.0]
            full_rate = float(group_of[id(parameter)].get("initial_lr", 0))
            is_held_back = rates[-1] > rates[0] or rates[-1] < full_rate / 100
            is_held_back &= any(rates) or not scheduled
            code = _why_still(life, parameter, rates[-1], is_held_back, any_moved[id(parameter)])
            groups[code].append(name)
    yield from _findings(groups, "parameter")


def _why_still(life: Life, parameter: Tensor, lr: float, held_back: bool, others_move: bool) -> str:
    if not life.got_gradient:  # moved by hand, as an average of another model is
        return ""
    if not life.stepped:
        return "" if life.moved else "no-optimizer-step"
    if life.got_signal and not life.stepped_with_signal:
        return "cleared-before-step"
    # A bias before a normalisation rightly has no gradient to speak of.
    if not life.got_signal and lr and (parameter.ndim > 1 or not others_move):
        return "zero-gradient"
    if life.moved:
        return ""
    if held_back:
        return "barely-moving"
    return "zero-lr" if not lr else "barely-moving" if others_move else "not-moving"


def of_layers(watch: Watch, models: list[nn.Module]) -> Iterator[Finding]:
    groups: dict[str, list[str]] = defaultdict(list)
    learning = [
        m for m in models if any(watch.lives[id(p)].stepped_with_signal for p in m.parameters())
    ]
    asleep = {
        id(layer)
        for model in learning
        if watch.seen_training.isdisjoint(map(id, model.modules()))
        for layer in model.modules()
    }
    for name, layer in watch.root.named_modules():
        calls = watch.calls.get(name, set())
        recorded = [call for call in calls if call.recording]
        own = list(layer.parameters())
        is_frozen = isinstance(layer, _BatchNorm) and own and not any(p.requires_grad for p in own)
        if is_frozen and any(call.training for call in calls):
            groups["frozen-statistics-move"].append(name)
        elif any(call.training and not call.recording for call in calls):
            groups["scoring-in-train-mode"].append(name)
        elif (
            any(c.learns for c in recorded) and not is_frozen and not any(c.training for c in calls)
        ):
            groups[
                "training-in-eval-mode" if id(layer) in asleep else "layers-in-eval-mode"
            ].append(name)
        if any(isinstance(hook, BasePruningMethod) for hook in layer._forward_pre_hooks.values()):
            groups["pruning-hooks"].append(name)
    yield from _findings(groups, "layer")


def of_values(watch: Watch) -> Iterator[Finding]:
    if watch.ruin:
        step, name, origin = watch.ruin
        yield non_finite(f"Step {step} left NaN or infinity in `{name}`.", origin)
    elif watch.bad_gradient:
        name, origin = watch.bad_gradient
        # A GradScaler overflows in backward, or as it multiplies the loss. Never in the model.
        if origin is None or "backward pass" in origin.words or "`mul`, outside" in origin.words:
            yield Finding(
                "steps-skipped",
                "warning",
                f"The gradient of `{name}` was NaN or infinite, but the weights were spared."
                + (f" It began in {origin.words}." if origin else ""),
                "A GradScaler does that in its first steps. If it goes on, look there.",
                (name,),
            )
        else:
            yield non_finite(f"The gradient of `{name}` was NaN or infinite.", origin)
    elif watch.bad_loss:
        yield non_finite("The step returned NaN or infinity.", watch.bad_loss)


def non_finite(what: str, origin: Origin | None) -> Finding:
    return Finding(
        "non-finite",
        "error",
        f"{what} It began in {origin.words}." if origin else what,
        "Check the data for NaN, keep `log`, `sqrt` and division away from zero, and if the values "
        "grew step by step, lower the learning rate.",
        (origin.layer,) if origin and origin.layer else (),
    )
