"""The data given to `fit` and `predict`, as checked tensors on the members' device."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchclinic._core.calling import evaluating, feed, uncompiled
from torchclinic._core.containers import map_tensors, tensors_in, with_tensors
from torchclinic._core.devices import widest_float
from torchclinic._core.losses import recognise
from torchclinic._core.random_state import preserved_random_state
from torchclinic._text import listed
from torchclinic._wrappers import unwrapped
from torchclinic.ensemble.fit_arguments import numbers
from torchclinic.ensemble.job import Data
from torchclinic.ensemble.objective import Loss
from torchclinic.ensemble.rows import count_rows, take
from torchclinic.ensemble.tables import (
    Columns,
    as_tensor,
    as_tensors,
    columns_of,
    gaps_in,
    in_order,
    input_dtype,
    is_array,
)
from torchclinic.report import ClinicError

_TRIAL_ROWS = 2


class Reader:
    """Whole numbers in an array may be categories or quantities, so a `member` is tried on them.

    `stacked` has the members' parameters, and `columns` are those of the table that they know.
    """

    def __init__(
        self, member: Callable[[], nn.Module], stacked: nn.Module, columns: Columns
    ) -> None:
        self.member, self.columns = member, columns
        self.dtype, self.device = input_dtype(stacked), next(stacked.parameters()).device

    def inputs(self, name: str, given: Any) -> Any:
        x = as_tensors(name, in_order(name, given, self.columns), self.dtype)
        count_rows(name, x)
        own, tensors = set(map(id, tensors_in(given))), list(tensors_in(x))
        unsure = [i for i, t in enumerate(tensors) if id(t) not in own and t.dtype == torch.long]
        tensors = list(tensors_in(x := self._moved(name, x)))
        for chosen in ([], unsure, *([i] for i in unsure)) if unsure else ():
            cast = [t.to(self.dtype) if i in chosen else t for i, t in enumerate(tensors)]
            if self._output(trial := with_tensors(x, cast)) is not None:
                return trial
        return x

    def _output(self, x: Any) -> Any:
        """On the CPU, where a number that is no category is an ordinary error."""
        member = unwrapped(self.member()).cpu()
        batch = map_tensors(Tensor.cpu, take(x, slice(_TRIAL_ROWS)))
        with suppress(Exception), preserved_random_state(), uncompiled(), evaluating(member):
            return feed(member, batch)
        return None

    def sides(
        self, pair: tuple[Any, Any], validation: Any, loss: Loss, by_row: Any, class_weight: Any
    ) -> tuple[Data, Data | None]:
        """The training data and the validation data, each with its weights."""
        training = self._data("training", pair, loss)
        by_class = _class_weights(class_weight, training.y)
        training = _weighted("`sample_weight`", training, by_row, by_class)
        if validation is None:
            return training, None
        if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
            raise ClinicError("The validation data must be two tensors. Give them as `(x, y)`.")
        x, y, weights = [*validation, None][:3]
        if len((wanted := columns_of(pair[1])).get("", ())) > 1:
            y = in_order("The validation y", y, wanted)
        held_out = self._data("validation", (x, y), loss)
        return training, _weighted("The validation's sample weights", held_out, weights, by_class)

    def _data(self, what: str, pair: Any, loss: Loss) -> Data:
        x, y = self.inputs(f"The {what} x", pair[0]), pair[1]
        if is_array(y):
            y = self._targets(as_tensor(f"The {what} y", y, self.dtype), x, loss)
        if not isinstance(y, Tensor) or not y.ndim:
            raise ClinicError(
                f"The {what} y must be one tensor or array with a row for each sample. Convert a "
                "list with `np.array`, and join several targets as columns."
            )
        if (rows := count_rows("x", x)) != len(y) or not rows:
            raise ClinicError(
                f"The {what} x has {rows:,} rows, and its y {len(y):,}. Give both the same number, "
                "and at least one."
            )
        for name, tensor in (*(("x", each) for each in tensors_in(x)), ("y", y)):
            is_inexact = tensor.is_floating_point() or tensor.is_complex()
            if is_inexact and not (finite := tensor.isfinite()).all():
                gaps = gaps_in(pair[name == "y"])
                raise ClinicError(
                    f"The {what} {name} holds NaN or infinity, first in row "
                    f"{int((~finite).nonzero()[0, 0])}{f' (see {listed(gaps)})' if gaps else ''}. "
                    "Fill in or drop the missing values."
                )
        return Data(x, self._moved(f"The {what} y", y))

    def _targets(self, y: Tensor, x: Any, loss: Loss) -> Tensor:
        """An array's whole numbers become what the loss takes: labels, or floats."""
        if y.is_complex() or (y != y.long()).any() or not len(y):
            return y
        if not isinstance(output := self._output(x), Tensor):
            return y
        first, other = y[:_TRIAL_ROWS], y.long() if y.is_floating_point() else y.to(self.dtype)
        if found := recognise(loss, tuple(output.shape), output.dtype, first):
            given = found.arguments
            are_labels = found.by_class and given["target"].shape != given["input"].shape
            if are_labels and y.ndim == given["target"].ndim == given["input"].ndim:
                y = y.squeeze(1)  # one column of a table
            return y.long() if are_labels else y.to(self.dtype)
        with suppress(Exception), preserved_random_state(), torch.enable_grad():
            for candidate in (y, other):
                with suppress(RuntimeError, TypeError):
                    trial = output.detach().requires_grad_()
                    torch.autograd.grad(loss(trial * 1, candidate[:_TRIAL_ROWS].clone()), trial)
                    return candidate
        return y

    def _moved(self, name: str, value: Any) -> Any:
        has_float64 = any(tensor.dtype == torch.float64 for tensor in tensors_in(value))
        if has_float64 and widest_float(self.device) != torch.float64:
            raise ClinicError(
                f"{name} is float64, which {self.device.type} does not have. Convert it with "
                "`.float()`."
            )
        return map_tensors(lambda tensor: tensor.detach().to(self.device), value)


def _weighted(name: str, data: Data, by_row: Any, by_class: Mapping[int, float] | None) -> Data:
    """The product of the two kinds of weight, scaled to a mean of 1."""
    if by_row is None and by_class is None:
        return data
    rows = len(data.y)
    weights = numbers([1.0] * rows if by_row is None else by_row)
    if weights.shape != (rows,):
        raise ClinicError(
            f"{name} must be {rows:,} numbers, one for each row, and has the shape "
            f"{list(weights.shape)}. Give a flat list or array of weights."
        )
    if (bad := ~(weights.isfinite() & (weights >= 0))).any():
        raise ClinicError(
            f"{name} holds {float(weights[bad][0]):g}, in row {int(bad.nonzero()[0])}. Give each "
            "row a weight of 0 or more."
        )
    weights /= weights.max()  # so that their sum cannot overflow
    if by_class is not None:
        weights *= numbers([by_class.get(label, 1.0) for label in _labels(data.y).tolist()])
    if not weights.mean() > 0:
        raise ClinicError(f"{name} and the class weights leave every row at zero. Raise some.")
    return _with_weights(data, weights / weights.mean())


def _with_weights(data: Data, weights: Tensor) -> Data:
    return replace(data, weights=weights.to(widest_float(data.y.device)).to(data.y.device))


def by_fold(training: Data, folds: Sequence[Tensor]) -> Data:
    """The same rows as held-out data. Each fold's weights get a mean of 1, to compare alike."""
    if training.weights is None:
        return training
    weights = numbers(training.weights)
    for fold, rows in enumerate(folds):
        if not weights[rows].any():
            raise ClinicError(
                f"Every row of fold {fold} has the weight zero, so it can score nothing. Drop the "
                "rows of weight zero before you make the folds."
            )
        weights[rows] /= weights[rows].mean()
    return _with_weights(training, weights)


def _class_weights(given: Any, y: Tensor) -> dict[int, float] | None:
    """From "balanced", a dictionary or a list. A class that is not named has the weight 1."""
    if given is None:
        return None
    classes, counts = (each.tolist() for each in _labels(y).unique(return_counts=True))
    if isinstance(given, str) and given == "balanced":
        return {c: len(y) / (len(classes) * n) for c, n in zip(classes, counts, strict=True)}
    values = numbers(list(given.values()) if isinstance(given, Mapping) else given)
    if values.ndim != 1 or not (values.isfinite() & (values >= 0)).all():
        raise ClinicError(
            '`class_weight` must be "balanced", a list with a number for each class, or a '
            "dictionary such as {1: 5.0}. No weight may be negative."
        )
    labels = list(given.keys()) if hasattr(given, "keys") else range(len(values))
    found = dict(zip(labels, values.tolist(), strict=True))
    unnamed, unknown = {*classes} - found.keys(), found.keys() - {*classes}
    if unnamed and (unknown or not hasattr(given, "keys")):
        raise ClinicError(
            f"`class_weight` has weights for {listed(list(map(repr, found)))}, but y has the "
            f"classes {listed(classes)}. Give a weight for each of y's own."
        )
    return found


def _labels(y: Tensor) -> Tensor:
    table = y.cpu().reshape(len(y), -1)
    if not y.is_complex() and (table == (whole := table.long())).all():
        if table.shape[1] == 1:
            return whole[:, 0]
        if (whole >= 0).all() and (whole.sum(1) == 1).all():
            return whole.argmax(1)
    raise ClinicError(
        "`class_weight` needs one class for each row of y, as a whole number or a one-hot row. "
        "For other targets, give `sample_weight`."
    )
