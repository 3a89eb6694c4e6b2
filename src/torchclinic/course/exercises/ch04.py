"""Exercises for chapter 04: graphs, chunks and retries."""

import copy
import sys
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from torchclinic.course.exercises.grading import Answer, Exercise, Mistake, case, require


def predict(model: nn.Module, inputs: list[torch.Tensor]) -> torch.Tensor:
    model.eval()
    with torch.no_grad():
        return torch.cat([model(x) for x in inputs])


def _check_predict(answer: Answer) -> None:
    for sizes in ([4, 4, 4], [5, 5, 2]):
        with case(f"batches of {sizes} rows, and a model with Dropout"):
            _require_lean_predictions(answer, sizes)


def _require_lean_predictions(answer: Answer, sizes: list[int]) -> None:
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(), nn.Linear(8, 2))
    inputs = [torch.randn(rows, 3) for rows in sizes]
    wanted = predict(copy.deepcopy(model), inputs)
    calls = []
    model[2].register_forward_hook(lambda _, __, out: calls.append((len(out), out.requires_grad)))

    result = answer(model, inputs)
    require(
        isinstance(result, torch.Tensor) and result.shape == wanted.shape,
        f"return one tensor of shape {tuple(wanted.shape)}. Join the outputs with `torch.cat`.",
    )
    require(
        torch.is_grad_enabled() and all(p.requires_grad for p in model.parameters()),
        "the model can no longer be trained. Use a `with` block, which undoes itself.",
    )
    require(not result.requires_grad, "your result holds the graph of every batch.")
    require(
        not any(built_graph for _, built_graph in calls),
        "you drop each graph, but only after building it. `torch.no_grad()` never builds one.",
    )
    require(
        max(rows for rows, _ in calls) <= max(sizes),
        "you run all the rows at once, which is what batches are there to avoid.",
    )
    require(
        torch.allclose(result, wanted, atol=1e-6),
        "the outputs differ. `no_grad` does not turn Dropout off: call `model.eval()`.",
    )


def accumulate(model: nn.Module, x: torch.Tensor, y: torch.Tensor, chunk_size: int) -> None:
    counted = (y != -100).sum()
    for x_part, y_part in zip(x.split(chunk_size), y.split(chunk_size), strict=True):
        loss = cross_entropy(model(x_part), y_part, reduction="sum") / counted
        loss.backward()


def _check_accumulate(answer: Answer) -> None:
    padded = torch.tensor([0, -100, -100, 1, -100, -100, -100, -100, 2, 0])
    cases = [
        (
            "8 rows",
            torch.arange(8) % 3,
            "Each chunk's loss must be scaled by its share of the rows.",
        ),
        ("10 rows", torch.arange(10) % 3, "The last chunk is short, so it must count for less."),
        ("10 rows, some padding", padded, "Divide by the number of labels that are not -100."),
    ]
    for description, y, advice in cases:
        with case(f"{description}, in chunks of 4"):
            _require_full_gradient(answer, y, advice)


def _require_full_gradient(answer: Answer, y: torch.Tensor, advice: str) -> None:
    model, x = nn.Linear(5, 3), torch.randn(len(y), 5)
    (wanted,) = torch.autograd.grad(cross_entropy(model(x), y), model.weight)
    waiting: list[bool] = []

    def watch(_: nn.Module, __: object, output: torch.Tensor) -> None:
        require(len(output) <= 4, f"you pass the model {len(output)} rows at once.")
        require(
            not waiting,
            "you start a chunk while the last one's graph is still held, which saves no memory. "
            "Call `backward()` inside the loop.",
        )
        if output.requires_grad:
            waiting.append(True)
            output.register_hook(lambda _: waiting.clear())

    def forget_padding(_: nn.Module, inputs: tuple[torch.Tensor], __: object) -> None:
        # A chunk that is all padding may rightly be skipped without a backward pass.
        if all((x[y != -100] != row).any(dim=1).all() for row in inputs[0]):
            waiting.clear()

    model.register_forward_hook(watch)
    model.register_forward_hook(forget_padding)
    model.weight.grad = torch.ones_like(wanted)
    answer(model, x, y, 4)
    if model.weight.grad is None or model.weight.grad.mean() < 0.5:
        raise Mistake("you clear the gradient that the model had. Add to it.")
    found = model.weight.grad - 1
    require(found.any(), "the gradient has not changed. Call `backward()`.")
    require(
        found.isfinite().all(),
        "the gradient is NaN. The mean over a chunk of nothing but padding is 0 / 0.",
    )
    require(
        torch.allclose(found, wanted, atol=1e-5),
        f"your gradient is not the batch's: it is {found.norm() / wanted.norm():.2f} times the "
        f"size. {advice}",
    )


def largest_batch(step: Callable[[int], object], most: int) -> int:
    fits, too_big = 0, most + 1
    while too_big - fits > 1:
        middle = (fits + too_big) // 2
        try:
            step(middle)
            fits = middle
        except torch.OutOfMemoryError:
            too_big = middle
    return fits


def _check_largest_batch(answer: Answer) -> None:
    for room in (64, 100, 777, 1, 0, 5000):
        with case(f"a card with room for {room} rows, and `most=1000`"):
            found = answer(_step_with_room(room, most=1000), 1000)
            require(
                found == min(room, 1000),
                f"you return {found!r}, not {min(room, 1000)}. Narrow the gap between a size that "
                "fits and one that does not, until they are neighbours.",
            )

    def broken(_: int) -> None:
        raise RuntimeError("mat1 and mat2 shapes cannot be multiplied")

    with case("a step with a shape error"):
        try:
            answer(broken, 1000)
        except RuntimeError:
            return
        raise Mistake("you take it for a full card. Catch only `torch.OutOfMemoryError`.")


def _step_with_room(room: int, most: int) -> Callable[[int], None]:
    tried = []

    def step(rows: int) -> None:
        tried.append(rows)
        require(
            not isinstance(sys.exception(), torch.OutOfMemoryError),
            "you retry inside the `except` block, where the traceback still holds the tensors.",
        )
        require(len(tried) <= 25, "you call `step` over 25 times. Halve the range at each call.")
        require(1 <= rows <= most, f"you try {rows} rows, which is not between 1 and `most`.")
        if rows > room:
            raise torch.OutOfMemoryError("CUDA out of memory (simulated).")

    return step


EXERCISES = (
    Exercise(
        "Predict without leaking",
        predict,
        _check_predict,
        hints=(
            "Validation needs two switches: one for the layers, and one for autograd.",
            "`.detach()` would stop the leak, but each batch would still build a graph.",
            "Call `model.eval()`. Then, under `torch.no_grad()`, `torch.cat` the batches' outputs.",
        ),
        explanation="`eval()` makes the answers right, and `no_grad()` makes them cheap: with no "
        "graph, each activation is freed once the next layer has used it. `torch.inference_mode()` "
        "works too. If the outputs themselves are large, move each to the CPU as it comes.",
    ),
    Exercise(
        "Accumulate over uneven chunks",
        accumulate,
        _check_accumulate,
        hints=(
            "The batch's loss is a sum over its labels, divided by how many there are.",
            "Dividing each chunk's mean by the number of chunks is right only when every chunk has "
            "as many labels.",
            "Use `reduction='sum'`, divide by `(y != -100).sum()` of the whole batch, and call "
            "`backward()` for each chunk.",
        ),
        explanation="Summing, then dividing by the whole batch's count, gives every label the same "
        "weight, whichever chunk it falls in. A mean of means favours labels in short or heavily "
        "padded chunks. Calling `backward()` inside the loop is what saves the memory, as it frees "
        "each graph before the next is built.",
    ),
    Exercise(
        "Find the largest batch",
        largest_batch,
        _check_largest_batch,
        hints=(
            "If a size fits, so does every smaller one. That allows a binary search.",
            "Keep two numbers: the largest size known to fit, and the smallest known not to.",
            "Start them at 0 and `most + 1`. Try the middle, and move one of them there. In the "
            "`except` block, do nothing but move it.",
        ),
        explanation="Starting just outside the range covers both ends with no special case: 0 when "
        "nothing fits, and `most` when everything does. Ten tries settle a thousand sizes. Each "
        "starts after the last `except` block has ended, so the failed attempt's tensors are gone, "
        "and any other error reaches you.",
    ),
)
