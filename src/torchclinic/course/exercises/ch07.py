"""Exercises for chapter 07: let the tensors say what is wrong."""

import copy

import torch
from torch import nn

from torchclinic._core.compat.modules import hook_tables
from torchclinic.course.exercises.grading import Answer, Exercise, case, require


def flat_features(body: nn.Module, image_shape: tuple[int, ...]) -> int:
    with torch.no_grad():
        return copy.deepcopy(body).eval()(torch.zeros(1, *image_shape)).numel()


def _check_flat_features(answer: Answer) -> None:
    cases = {
        "a padded convolution": (nn.Conv2d(1, 4, 3, padding=1), (1, 8, 8)),
        "strides and an oblong image": (nn.Conv2d(3, 5, 3, stride=2), (3, 11, 18)),
        "BatchNorm on a 1x1 map": (nn.Sequential(nn.Conv2d(1, 6, 4), nn.BatchNorm2d(6)), (1, 4, 4)),
        "a body in eval mode": (nn.MaxPool2d(2).eval(), (2, 5, 5)),
    }
    for description, (body, shape) in cases.items():
        with case(description):
            before, wanted = copy.deepcopy(body.state_dict()), flat_features(body, shape)
            was_training, found = body.training, answer(body, shape)
            require(found == wanted, f"you return {found}, but one image gives {wanted} numbers.")
            require(body.training == was_training, "you leave it in another mode. Work on a copy.")
            require(
                all(torch.equal(before[key], value) for key, value in body.state_dict().items()),
                "your trial image changed BatchNorm's running statistics. Use eval mode.",
            )


def bad_rows(labels: torch.Tensor, classes: int) -> list[int]:
    out_of_range = (labels < 0) | (labels >= classes)
    return (out_of_range & (labels != -100)).nonzero().flatten().tolist()


def _check_bad_rows(answer: Answer) -> None:
    cases = [
        ([0, 1, 2], "All of these are fine."),
        ([1, 2, 3], "The highest class is `classes - 1`."),
        ([-1, 0, 7, -2], "Negative labels are out of range too."),
        ([-100, 0, 5], "-100 means 'ignore this row', and is allowed."),
    ]
    for values, advice in cases:
        with case(f"the labels {values} and 3 classes"):
            found, wanted = answer(torch.tensor(values), 3), bad_rows(torch.tensor(values), 3)
            require(isinstance(found, list), "return a list. `.flatten().tolist()` makes one.")
            require(found == wanted, f"you return {found}, not {wanted}. {advice}")


def failing_layer(model: nn.Module, x: torch.Tensor) -> str | None:
    running, handles = [], []
    for name, layer in model.named_modules():
        handles.append(layer.register_forward_pre_hook(lambda *_, name=name: running.append(name)))
        handles.append(layer.register_forward_hook(lambda *_: running.__delitem__(-1)))
    try:
        model(x)
    except Exception:
        return running[-1]
    finally:
        for handle in handles:
            handle.remove()
    return None


class _Skip(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.last, self.first = nn.Linear(5, outputs), nn.Linear(4, 5)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.last(self.first(x))


def _check_failing_layer(answer: Answer) -> None:
    cases: list[tuple[str, list[nn.Module], str | None, str]] = [
        ("a wrong second layer", [nn.Linear(4, 3), nn.Linear(2, 2)], "1", ""),
        ("a sound model", [_Skip(4)], None, "Return None when nothing fails."),
        ("a nested layer", [nn.Linear(4, 3), _Skip(4)], "1.first", "Name the innermost one."),
        ("a block whose own `+` fails", [_Skip(3)], "0", "Its layers had already finished."),
    ]
    for description, layers, wanted, advice in cases:
        with case(description):
            model = nn.Sequential(*layers)
            found = answer(model, torch.ones(2, 4))
            require(found == wanted, f"you return {found!r}, not {wanted!r}. {advice}")
            require(
                not any(any(hook_tables(each).values()) for each in model.modules()),
                "your hooks are still on the model. Remove them in a `finally`.",
            )


EXERCISES = (
    Exercise(
        "Let the model count its features",
        flat_features,
        _check_flat_features,
        hints=(
            "Do no arithmetic. Make one image of zeros, and see what comes out.",
            "BatchNorm refuses a batch of one in training mode, and would learn from your zeros.",
            "Run `copy.deepcopy(body).eval()` on `torch.zeros(1, *image_shape)`; take `.numel()`.",
        ),
        explanation="Asking the model stays right when somebody changes a stride. The copy in eval "
        "mode keeps the trial image out of BatchNorm's statistics, and leaves the caller's mode "
        "alone. `nn.LazyLinear` does the same job by waiting for the first real batch.",
    ),
    Exercise(
        "Find the labels that would crash a GPU",
        bad_rows,
        _check_bad_rows,
        hints=(
            "Build a boolean mask. Combine conditions with `|` and `&`, each in brackets.",
            "A label is bad if it is below 0 or at least `classes`, unless it is -100.",
            "`mask.nonzero().flatten().tolist()` gives the rows.",
        ),
        explanation="Run this once on all your labels, on the CPU, before training. It takes "
        "milliseconds, and names the rows. A device-side assert names nothing, and may come hours "
        "into the run.",
    ),
    Exercise(
        "Name the layer that fails",
        failing_layer,
        _check_failing_layer,
        hints=(
            "A forward pre-hook runs as a module starts. A forward hook runs only if it finishes.",
            "Keep a stack of names: push in the pre-hook, pop in the hook. Both must return None.",
            "After the error, the top of the stack is the answer. Bind each name with a default "
            "argument, as in `lambda *_, name=name: ...`.",
        ),
        explanation="The stack holds the modules that have started and not finished, so its top is "
        "the innermost one at the moment of the error. The last layer to *start* would be the "
        "wrong answer when a block's own arithmetic fails. A hook that returns a value replaces "
        "the output, which is why this one deletes instead of using `pop`.",
    ),
)
