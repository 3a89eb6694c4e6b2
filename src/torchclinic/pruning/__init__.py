"""Make a model really smaller, and tell "sparse" from "smaller"."""

from torchclinic.pruning.shrinking import shrink
from torchclinic.pruning.sizes import Size, report

__all__ = ["Size", "report", "shrink"]
