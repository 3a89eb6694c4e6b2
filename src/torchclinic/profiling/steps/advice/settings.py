"""Switches that slow a whole run: anomaly detection, threads, precision and the device."""

import itertools
import linecache
import re
import sys
from collections.abc import Iterator

import torch

from torchclinic._core.source_lines import Line, is_cell, is_library, source_of
from torchclinic._text import counted
from torchclinic.profiling.steps.advice.ranking import Advice, adviser, fault_if, of_a_step, total
from torchclinic.profiling.steps.layers import WAITING
from torchclinic.profiling.steps.summary import Summary

# A line that surely turns it on, and one that may.
_SWITCHES = (
    re.compile(r"^[^#\"']*detect_anomaly(\((mode=)?True|\(\)|=True)"),
    re.compile(r"^[^#\"']*detect_anomaly[(=](?!(mode=)?False)"),
)


def _computing(run: Summary, *more: str) -> float:
    return run.in_all(sum(run.phases[phase] for phase in ("forward", "backward", *more)))


def _anomaly_line(run: Summary) -> Line | None:
    """In the loop's own files first, and then in imported modules and in cells, latest first."""
    imported = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
    cells = filter(is_cell, reversed(list(linecache.cache)))
    names = dict.fromkeys([*(file for file, _ in run.roles.anchors.backward), *imported, *cells])
    for switch, name in itertools.product(_SWITCHES, names):
        if isinstance(name, str) and name.endswith((".py", ">")) and not is_library(name):
            for number, text in enumerate(source_of(name), 1):
                if switch.search(text):
                    return Line(name, number)
    return None


@adviser("anomaly-detection")
def anomaly_detection(run: Summary) -> Iterator[Advice]:
    if run.circumstances.anomaly_backwards * 2 > max(run.all_steps * run.batches, 1):
        line = _anomaly_line(run)
        message = (
            "Anomaly detection is on, so every operation records a traceback and every gradient is "
            "searched for NaN. "
        ) + (f"See {line}." if line else "An import or an earlier cell may have turned it on.")
        fix = "Call `torch.autograd.set_detect_anomaly(False)`. It is only for finding a NaN."
        yield Advice("anomaly-detection", "slip", _computing(run), message, fix, is_loose=True)


@adviser("too-many-threads")
def too_many_threads(run: Summary) -> Iterator[Advice]:
    threads, cores = run.circumstances.threads, run.circumstances.cores
    if threads > cores and run.circumstances.device == "cpu":
        message = f"torch uses {threads} threads, and this process has {counted(cores, 'core')}."
        fix = f"Call `torch.set_num_threads({cores})`, or set `OMP_NUM_THREADS={cores}`."
        yield Advice(
            "too-many-threads", "fault", _computing(run, "optimizer"), message, fix, is_loose=True
        )
    workers = max((loader.workers for loader in run.tally.waits), default=0)
    if 1 < threads <= cores < threads + workers and run.circumstances.device == "cpu":
        message = (
            f"torch's {threads} threads share {cores} cores with {counted(workers, 'worker')}."
        )
        fix = f"Try `torch.set_num_threads({max(1, cores - workers)})`."
        seconds = _computing(run, "optimizer") / 2
        yield Advice("too-many-threads", "option", seconds, message, fix, is_loose=True)


@adviser("float64")
def float64(run: Summary) -> Iterator[Advice]:
    if run.circumstances.dtype == torch.float64:
        # Some kernels, such as a CPU's convolutions, lose far more than the factor of two.
        fix = "Unless you need the precision, use `model.float()`, and convert the data once."
        message = "The model's weights are float64, which is at least twice the work of float32."
        yield Advice("float64", "option", _computing(run, "optimizer"), message, fix, is_loose=True)


@adviser("averaging-each-batch")
def averaging_each_batch(run: Summary) -> Iterator[Advice]:
    if run.circumstances.averages_each_batch and run.tally.fetches >= 2 * run.steps:
        message = "DDP averages the gradients after each batch, though only the last is needed."
        fix = "Run all but the last batch of a step, forward and backward, under `model.no_sync()`."
        seconds = run.in_all(run.phases["backward"]) * (1 - 1 / run.batches)
        yield Advice("averaging-each-batch", "option", seconds, message, fix, is_loose=True)


@adviser("waiting-for-ranks")
def waiting_for_ranks(run: Summary) -> Iterator[Advice]:
    for layer in (layer for layer in run.layers if layer.name == WAITING):
        message = (
            f"After its own backward, this rank waits {of_a_step(layer.seconds, run)} for DDP to "
            "average the gradients."
        )
        fix = (
            "Read each rank's breakdown: the one that waits least holds up the others. If all "
            "wait alike, the link is slow, so accumulate several batches under `model.no_sync()`."
        )
        kind = fault_if(layer.seconds > run.step_seconds / 2)
        yield Advice("waiting-for-ranks", kind, run.in_all(layer.seconds), message, fix)


@adviser("accelerator-unused")
def accelerator_unused(run: Summary) -> Iterator[Advice]:
    if run.circumstances.device == "cpu" and run.circumstances.dtype is not None:
        device = torch.accelerator.current_accelerator()
        # Counting CUDA's devices does not start it, so that the process can still fork.
        if device is not None and torch.get_device_module(device).device_count():
            message = f"The model is on the CPU, and this machine has a {device.type} device."
            fix = f'Unless it is tiny, move it and each batch with `.to("{device.type}")`.'
            yield Advice(
                "accelerator-unused",
                "option",
                _computing(run, "optimizer"),
                message,
                fix,
                is_loose=True,
            )


@adviser("unpinned-memory", "full-precision", "convolution-tuning", "data-parallel")
def on_cuda(run: Summary) -> Iterator[Advice]:
    given, computing = run.circumstances, _computing(run)
    if given.device != "cuda":
        return
    if any(not (loader.is_pinned or loader.in_memory) for loader in run.tally.waits):
        seconds = total(c for c in run.costs if c.phase == "data" and c.stage == "fetched")
        message = f"Copying a batch from memory that is not pinned takes {of_a_step(seconds, run)}."
        fix = "Give the DataLoader `pin_memory=True`, and copy with `non_blocking=True`."
        yield Advice("unpinned-memory", "option", run.in_all(seconds), message, fix)
    if given.dtype == torch.float32 and not (given.has_autocast or given.has_tf32):
        message = "Matrix products run in full float32, which leaves a GPU's tensor cores idle."
        fix = (
            'Run forward under `torch.autocast("cuda", torch.bfloat16)`, or call '
            '`torch.set_float32_matmul_precision("high")`. Both need an Ampere GPU or a later one.'
        )
        yield Advice("full-precision", "option", computing, message, fix, is_loose=True)
    shapes = len(given.input_shapes)
    if (
        given.has_convolutions
        and shapes
        and (shapes > 10 if given.tunes_convolutions else shapes < 3)
    ):
        message = (
            "cuDNN times its convolution kernels anew for each of many input shapes."
            if given.tunes_convolutions
            else "The input's shape is fixed, and cuDNN picks its kernels without timing them."
        )
        fix = f"Set `torch.backends.cudnn.benchmark = {not given.tunes_convolutions}`."
        yield Advice("convolution-tuning", "option", computing, message, fix, is_loose=True)
    if given.is_data_parallel:
        message = "`nn.DataParallel` copies the model to every GPU in each step, from one process."
        fix = "Use `DistributedDataParallel`, with a process for each GPU."
        yield Advice("data-parallel", "option", computing, message, fix, is_loose=True)
