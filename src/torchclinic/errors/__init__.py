"""Say what a PyTorch error means, and what to do next."""

from torchclinic.errors.explaining import explain

__all__ = ["explain"]
