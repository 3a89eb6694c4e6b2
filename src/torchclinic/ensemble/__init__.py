"""Train many small models as one."""

from typing import TYPE_CHECKING, Any

from torchclinic._core.packages import require as _require
from torchclinic.ensemble.history import History
from torchclinic.ensemble.model import Consensus, Ensemble

if TYPE_CHECKING:
    from torchclinic.ensemble.estimators import EnsembleClassifier as EnsembleClassifier
    from torchclinic.ensemble.estimators import EnsembleRegressor as EnsembleRegressor

# The estimators are left out, so that `import *` does not need scikit-learn.
__all__ = ["Consensus", "Ensemble", "History"]
ON_FIRST_USE = ("EnsembleClassifier", "EnsembleRegressor")


def __getattr__(name: str) -> Any:
    if name in ON_FIRST_USE:
        return getattr(_require(f"{__name__}.estimators", f"tc.ensemble.{name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *ON_FIRST_USE})
