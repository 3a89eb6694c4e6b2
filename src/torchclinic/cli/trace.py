"""`torchclinic trace merge`."""

import argparse
import os
from pathlib import Path
from typing import Any

from torchclinic.report import Finding, Report


def add_to(topics: Any, with_json: argparse.ArgumentParser) -> None:
    trace = topics.add_parser("trace", help="work with profiler traces")
    merge = trace.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "merge",
        parents=[with_json],
        help="put traces in one file, each in labelled rows of its own",
    )
    merge.add_argument(
        "traces", nargs="+", metavar="[LABEL=]FILE", help="the label defaults to the file's name"
    )
    merge.add_argument("-o", "--out", required=True, help="the file to write; .gz compresses it")
    merge.add_argument("--force", action="store_true", help="replace OUT if it exists")
    merge.set_defaults(run=_merge)


def _merge(options: argparse.Namespace) -> Report:
    from torchclinic._core.files import as_path
    from torchclinic.profiling import merge_traces

    traces: dict[str, str] = {}
    for argument in options.traces:
        label, _, path = argument.partition("=")
        if not path or os.path.lexists(as_path(argument)):  # a file's name may hold an equals sign
            label, path = Path(argument.removesuffix(".gz")).stem, argument
        while label in traces:
            label += " again"
        traces[label] = path
    merge_traces(traces, options.out, overwrite=options.force)
    message = f"Wrote {options.out}. Open it at https://ui.perfetto.dev or in Chrome DevTools."
    return Report([Finding("written", "info", message, names=tuple(traces))], title="Merge")
