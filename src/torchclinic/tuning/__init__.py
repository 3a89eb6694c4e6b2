"""Check a Ray Tune search, and run it on a cluster that is private, quiet, and tidy."""

from torchclinic.tuning.checking import preflight
from torchclinic.tuning.clusters import cluster

__all__ = ["cluster", "preflight"]
