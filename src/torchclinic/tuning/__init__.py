"""Check a Ray Tune search, and run it on a cluster that is private, quiet, and tidy."""

from torchclinic.tuning.clusters import cluster
from torchclinic.tuning.preflight_checks import preflight

__all__ = ["cluster", "preflight"]
