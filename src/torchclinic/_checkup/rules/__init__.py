"""Turn what the recorder saw into findings. A new rule is one entry in one of these files."""

from torchclinic._checkup.rules.layers import of_layers
from torchclinic._checkup.rules.parameters import of_parameters
from torchclinic._checkup.rules.values import non_finite, of_values

__all__ = ["non_finite", "of_layers", "of_parameters", "of_values"]
