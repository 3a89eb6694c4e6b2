"""Stop a loss from using what `forward` computed beside its output, such as `layer.side_loss`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakSet

from torch import UntypedStorage

from torchclinic._core.compat.dispatch import TorchDispatchMode, written_arguments
from torchclinic._core.tensors import storages_in
from torchclinic.report import ClinicError


class _Observer(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, see: Callable[[Any, Any, Any], None]) -> None:
        super().__init__()
        self.see = see

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        self.see([args, kwargs], written_arguments(func, args, kwargs or {}), result)
        return result


class SideOutputs:
    """It goes by memory, so it does not matter where such a tensor is kept, or who put it there."""

    def __init__(self) -> None:
        self._computed: WeakSet[UntypedStorage] = WeakSet()

    def noting(self) -> AbstractContextManager[Any]:
        """A context in which to run the model."""
        return _Observer(self._note)

    def refusing(self) -> AbstractContextManager[Any]:
        """A context in which to run the loss, on copies of the outputs."""
        return _Observer(self.refuse)

    def _note(self, read: Any, written: Any, result: Any) -> None:
        older = storages_in(read)
        self._computed.update(each for key, each in storages_in(result).items() if key not in older)
        self._computed.update(storages_in(written).values())

    def refuse(self, read: Any, *_: Any) -> None:
        """Raise if the model computed any of the tensors in `read`."""
        if any(storage in self._computed for storage in storages_in(read).values()):
            raise ClinicError(
                "The loss uses a tensor that `forward` computed, other than an output with one row "
                "for each sample that depends on that sample alone: a side loss kept on a module, "
                "the model's own `output.loss`, a time-first output, or the like. Chunks would "
                "give another gradient than the whole batch. Return its values for each sample "
                "from `forward`, batch-first, and reduce them in the loss."
            )
