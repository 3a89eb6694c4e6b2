"""Exercises for chapter 06: keeping the members of a stack apart."""

import copy
from collections.abc import Callable, Mapping

import torch
from torch.func import vmap

from torchclinic.course.exercises.grading import Answer, Exercise, case, require

Stack = dict[str, torch.Tensor]


def _stack(members: int) -> Stack:
    """With three members every dimension is 3, so a wrong broadcast raises no error."""
    shapes = {"weight": (3, 3), "bias": (3,), "kernel": (3, 3, 3, 3)}
    return {name: torch.randn(members, *shape) for name, shape in shapes.items()}


def _close(found: object, wanted: Stack) -> bool:
    require(
        isinstance(found, Mapping) and set(found) == set(wanted),
        "return a dictionary with the same keys.",
    )
    assert isinstance(found, Mapping)
    return all(
        found[name].shape == tensor.shape and torch.allclose(found[name], tensor, atol=1e-5)
        for name, tensor in wanted.items()
    )


def forward_each(
    forward: Callable[..., torch.Tensor], stacked: dict[str, torch.Tensor], batches: torch.Tensor
) -> torch.Tensor:
    return vmap(forward, in_dims=(0, 0))(stacked, batches)


def _check_forward_each(answer: Answer) -> None:
    calls = []

    def forward(parameters: Stack, x: torch.Tensor) -> torch.Tensor:
        calls.append(x.shape)
        require(
            parameters["weight"].ndim == 2,
            "`forward` gets the whole stack. Use `vmap`, with 0 in `in_dims` for the parameters.",
        )
        require(x.ndim == 2, "each member gets all the batches. `None` in `in_dims` means shared.")
        return x @ parameters["weight"].T + parameters["bias"]

    for members, rows in ((3, 3), (5, 2)):
        with case(f"{members} members, with {rows} rows each"):
            stacked, batches = _stack(members), torch.randn(members, rows, 3)
            wanted = batches @ stacked["weight"].mT + stacked["bias"][:, None]
            calls.clear()
            found = answer(forward, stacked, batches)
            require(len(calls) == 1, f"you call `forward` {len(calls)} times. `vmap` needs one.")
            require(
                found.shape == wanted.shape and torch.allclose(found, wanted, atol=1e-5),
                "member i does not get batch i. Map both arguments over their dimension 0.",
            )


def sgd_each(
    stacked: dict[str, torch.Tensor], gradients: dict[str, torch.Tensor], rates: torch.Tensor
) -> dict[str, torch.Tensor]:
    def one_member(p: torch.Tensor, gradient: torch.Tensor, lr: torch.Tensor) -> torch.Tensor:
        return p - lr * gradient

    return {name: vmap(one_member)(p, gradients[name], rates) for name, p in stacked.items()}


def _check_sgd_each(answer: Answer) -> None:
    for members in (3, 5, 1):
        with case(f"a stack of {members}, with tensors of 2, 3 and 5 dimensions"):
            stacked, gradients = _stack(members), _stack(members)
            rates, before = torch.linspace(0.1, 0.9, members), copy.deepcopy(stacked)
            wanted = sgd_each(stacked, gradients, rates)
            found = answer(stacked, gradients, rates)
            require(_close(stacked, before), "you change `stacked`. Return new tensors.")
            uphill = sgd_each(stacked, gradients, -rates)
            require(not _close(found, uphill), "you step uphill. Subtract the gradient.")
            require(
                _close(found, wanted),
                "member i must move by `-rates[i]` times its gradient. Broadcasting lines up the "
                "last dimensions, but the members are the first, in tensors of every rank.",
            )


def clip_each(gradients: dict[str, torch.Tensor], max_norm: float) -> dict[str, torch.Tensor]:
    def one_member(own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        norm = torch.cat([gradient.flatten() for gradient in own.values()]).norm()
        scale = (max_norm / (norm + 1e-6)).clamp(max=1)
        return {name: gradient * scale for name, gradient in own.items()}

    return vmap(one_member)(gradients)


def _check_clip_each(answer: Answer) -> None:
    cases = [
        ("gradients within the limit", [0.01, 0.02], "Leave them alone: never scale up."),
        ("one member with a large gradient", [5.0], "Take one norm over all of its tensors."),
        ("one member of three that explodes", [0.01, 1e4, 1.0], "Each needs a norm of its own."),
        ("a member whose gradient is zero", [0.0, 1.0], "Do not divide zero by zero."),
    ]
    for limit, (description, sizes, advice) in enumerate(cases, start=1):
        with case(f"{description}, and `max_norm={limit}`"):
            gradients = {
                name: torch.einsum("m...,m->m...", tensor, torch.tensor(sizes))
                for name, tensor in _stack(len(sizes)).items()
            }
            wanted = clip_each(gradients, float(limit))
            require(
                _close(answer(gradients, float(limit)), wanted),
                f"your result differs from clipping each member alone. {advice}",
            )


EXERCISES = (
    Exercise(
        "Give each member its own batch",
        forward_each,
        _check_forward_each,
        hints=(
            "Only `in_dims` differs from the chapter's `forward_all`.",
            "`None` means that an argument is shared. A number names the dimension to map over.",
            "Return `vmap(forward, in_dims=(0, 0))(stacked, batches)`.",
        ),
        explanation="Both arguments are now sliced along their first dimension, so member i meets "
        "batch i. That is also `vmap`'s default. Draw each member's rows at random with "
        "replacement and you have *bagging*, whose members differ in their data as well as their "
        "first weights.",
    ),
    Exercise(
        "A learning rate for each member",
        sgd_each,
        _check_sgd_each,
        hints=(
            "`rates * gradient` lines `rates` up with the *last* dimension, not the first.",
            "A bias needs `rates` in the shape [members, 1], and a weight [members, 1, 1].",
            "Use `rates.view(-1, *[1] * (p.ndim - 1))`. Or write the update for one member, and "
            "`vmap` it.",
        ),
        explanation="Written for one member, the update has no shapes to get wrong, and `vmap` "
        "lines up the first dimensions. The plain product is dangerous because it raises no error "
        "when the last dimension happens to equal the number of members. With this step, one run "
        "of the stack is a whole learning-rate sweep.",
    ),
    Exercise(
        "Clip each member's gradient",
        clip_each,
        _check_clip_each,
        hints=(
            "One norm for each member: over all its tensors, and over no other member's.",
            "Write it for one member and `vmap` it. `vmap` accepts and returns dictionaries.",
            "`if norm > max_norm` fails under `vmap`, where members may disagree. Multiply by "
            "`(max_norm / (norm + 1e-6)).clamp(max=1)`.",
        ),
        explanation="Calling `clip_grad_norm_` on the stack would take one norm over all members, "
        "so one that explodes would shrink everybody's step. Anything that reduces over a whole "
        "tensor couples the members in this way, unless it runs under `vmap`. The clamp does the "
        "work of an `if`, and the small constant keeps a zero gradient from becoming NaN.",
    ),
)
