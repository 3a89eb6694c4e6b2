"""Rules about a layer's mode and hooks."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from torchclinic._checkup.recorder import Call, Recorder
from torchclinic._checkup.rules.rule import Rule, judge
from torchclinic._core.compat.modules import BatchNorm, masked_names
from torchclinic.report import Finding


@dataclass(frozen=True)
class Layer:
    module: nn.Module
    calls: set[Call]
    model_in_eval_mode: bool  # its whole model learns, and none of it ran in training mode

    @property
    def frozen_norm(self) -> bool:
        flags = [parameter.requires_grad for parameter in self.module.parameters(recurse=False)]
        return isinstance(self.module, BatchNorm) and bool(flags) and not any(flags)

    @property
    def ran_in_training(self) -> bool:
        return any(call.training for call in self.calls)

    @property
    def learns_in_eval_mode(self) -> bool:
        learns = any(call.recording and call.learns for call in self.calls)
        return learns and not self.frozen_norm and not self.ran_in_training


RULES: tuple[Rule[Layer], ...] = (
    Rule(
        "training-in-eval-mode",
        "error",
        lambda layer: layer.learns_in_eval_mode and layer.model_in_eval_mode,
        "The model trains in eval mode, which switches off {} of BatchNorm or Dropout.",
        "Call `model.train()` before training, and again after each validation.",
    ),
    Rule(
        "layers-in-eval-mode",
        "warning",
        lambda layer: layer.learns_in_eval_mode,
        "Training runs with {} of BatchNorm or Dropout in eval mode.",
        "That can be deliberate in fine-tuning. If not, call `model.train()`.",
    ),
    Rule(
        "frozen-statistics-move",
        "warning",
        lambda layer: layer.frozen_norm and layer.ran_in_training,
        "BatchNorm is frozen in {}, but in training mode, so its running statistics still change.",
        "To freeze those too, call `.eval()` on the layers after each `model.train()`.",
    ),
    Rule(
        "scoring-in-train-mode",
        "warning",
        lambda layer: any(call.training and not call.recording for call in layer.calls),
        "Under `no_grad`, {} of BatchNorm or Dropout ran in training mode.",
        "If that is validation, call `model.eval()` first.",
    ),
    Rule(
        "pruning-hooks",
        "warning",
        lambda layer: masked_names(layer.module),
        "Pruning masks are still on {}. They keep zeros at zero, and cost time and memory.",
        "Call `prune.remove` when fine-tuning is over, before you save or time the model.",
        additional=True,
    ),
)


def of_layers(seen: Recorder, models: list[nn.Module]) -> Iterator[Finding]:
    asleep = {
        id(layer)
        for model in models
        if any(seen.lives[id(p)].stepped_with_signal for p in model.parameters())
        and seen.seen_training.isdisjoint(map(id, model.modules()))
        for layer in model.modules()
    }
    facts = {
        name: Layer(layer, seen.calls.get(name, set()), id(layer) in asleep)
        for name, layer in seen.root.named_modules()
    }
    return judge(RULES, facts, "layer")
