"""Run Ray Tune on a cluster that is private, quiet, and gone when the block ends."""

from torchclinic.tuning.clusters import cluster

__all__ = ["cluster"]
