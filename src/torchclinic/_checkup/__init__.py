"""Run the reader's own training step a few times, and report everything that looks wrong."""

from torchclinic._checkup.run_checkup import checkup

__all__ = ["checkup"]
