"""Import a package that only some tools need, or say how to get it."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from types import ModuleType

from torchclinic.report import ClinicError

# Where pip's name is not the module's.
_PIP_NAMES = {
    "GPUtil": "gputil setuptools",
    "IPython": "ipython",
    "PIL": "pillow",
    "distutils": "setuptools",
    "ray": '"ray[tune]"',
    "sklearn": "scikit-learn",
    "torch_pruning": "torch-pruning",
}


class MissingPackageError(ClinicError, ModuleNotFoundError):
    """Also what a plain `import` would have raised, for programs that catch that."""


def require(module: str, purpose: str) -> ModuleType:
    """`purpose` starts the message, as in "Drawing a figure"."""
    with needing(purpose):
        return importlib.import_module(module)


@contextmanager
def needing(purpose: str) -> Iterator[None]:
    """Turn an import in the block that fails for want of a package into a refusal."""
    try:
        yield
    except MissingPackageError:
        raise
    except ImportError as error:
        # Ray Tune raises an error of its own from that of the package that it lacks.
        cause = error if isinstance(error, ModuleNotFoundError) else error.__cause__
        if not isinstance(cause, ModuleNotFoundError) or not cause.name:
            raise
        missing = cause.name.partition(".")[0]
        if missing == "torchclinic":  # a fault of ours, and not on PyPI
            raise
        raise MissingPackageError(
            f"{purpose} needs the package {missing}, which is not installed. Install it with "
            f"`{install_command(_PIP_NAMES.get(missing, missing))}`.",
            name=missing,
        ) from None


def install_command(requirements: str) -> str:
    """Left to itself, pip takes the newest Ray and replaces the pyarrow that Colab has loaded."""
    words = ["pip install", requirements]
    if "ray[tune]" in requirements:
        words += [f"pyarrow=={each.version}" for each in metadata.distributions(name="pyarrow")][:1]
    return " ".join(words)
