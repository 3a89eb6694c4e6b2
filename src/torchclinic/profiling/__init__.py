"""Time candidates against each other, and put profiler traces side by side."""

from torchclinic.profiling.comparison import Comparison, Timing
from torchclinic.profiling.operators import Difference, difference
from torchclinic.profiling.timelines import timeline
from torchclinic.profiling.timing import compare
from torchclinic.profiling.traces import merge_traces

__all__ = [
    "Comparison",
    "Difference",
    "Timing",
    "compare",
    "difference",
    "merge_traces",
    "timeline",
]
