"""The reader's own measure of a member, taken on its held-out rows."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchclinic._core.calling import accepts
from torchclinic._core.containers import map_tensors, tensors_in
from torchclinic._text import listed
from torchclinic.report import ClinicError


class Metric:
    def __init__(self, function: Callable[[Any, Tensor], Any], greater_is_better: object) -> None:
        if isinstance(function, type) or not accepts(function, 2):
            raise ClinicError("`metric` must be a function of (output, y) that returns a number.")
        if str(getattr(function, "__module__", "")).startswith("sklearn."):
            raise ClinicError(
                "scikit-learn's metrics take y first, and `metric` gets (output, y). Wrap it, as "
                "in `lambda output, y: accuracy_score(y, output.argmax(1))`."
            )
        if not isinstance(greater_is_better, bool):
            raise ClinicError(
                "Say which way the metric goes: `greater_is_better=True`, as for accuracy, or "
                "`False`, as for an error."
            )
        self.function, self.sign = function, -1 if greater_is_better else 1

    def __call__(self, outputs: Any, y: Tensor) -> Tensor:
        """Both have the members first. One whose output holds NaN is not asked about."""
        outputs, values = map_tensors(Tensor.cpu, outputs), [math.nan] * len(y)
        broken = sum(t.reshape(len(y), -1).isnan().any(1) for t in tensors_in(outputs))
        for member, own in enumerate(y.cpu()):
            if not torch.as_tensor(broken)[member]:
                output = map_tensors(lambda t, i=member: t[i].clone(), outputs)  # type: ignore[misc]
                values[member] = self._of_one(output, own.clone())
        return torch.tensor(values, dtype=torch.float64, device="cpu")

    def _of_one(self, output: Any, y: Tensor) -> float:
        try:
            value = self.function(output, y)
        except Exception:
            if any(tensor.isinf().any() for tensor in tensors_in(output)):
                return math.nan
            raise
        try:
            return float(value)
        except (TypeError, ValueError, RuntimeError):
            raise ClinicError(
                f"`metric` returned {listed([repr(value)])}. Return one number, such as a mean."
            ) from None
