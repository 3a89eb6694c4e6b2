"""The `torchclinic` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from torchclinic import __version__
from torchclinic._text import printable
from torchclinic.report import ClinicError, Finding, Report

DIFFERENT, REFUSED = 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        report: Report = options.run(options)
    except ClinicError as error:
        if options.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        print(f"torchclinic: {printable(str(error))}", file=sys.stderr)
        return REFUSED
    text = json.dumps(report.to_dict(), indent=2) if options.json else str(report)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    differs = options.run is _diff and report.findings[0].code != "same"
    return DIFFERENT if differs else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchclinic", description="Diagnostics for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    topics = parser.add_subparsers(required=True, metavar="TOPIC")
    checkpoint = topics.add_parser(
        "checkpoint",
        help="look inside, compare and clean checkpoints",
        description="No model is needed, and no code from a file ever runs.",
        epilog="Exit status: 0 on success, 1 when diff finds a difference, 2 on any error.",
    )
    commands = checkpoint.add_subparsers(required=True, metavar="COMMAND")

    inspect = commands.add_parser("inspect", help="say what a checkpoint holds")
    inspect.add_argument("file", metavar="FILE")
    inspect.set_defaults(run=_inspect)

    diff = commands.add_parser("diff", help="compare the weights of two checkpoints")
    diff.add_argument("first", metavar="A")
    diff.add_argument("second", metavar="B")
    diff.add_argument("--key-a", metavar="KEY", help="the entry of A, if it has several")
    diff.add_argument("--key-b", metavar="KEY", help="the entry of B, if it has several")
    diff.set_defaults(run=_diff)

    fix = commands.add_parser("fix", help="write a clean state dict, as .pt or .safetensors")
    fix.add_argument("source", metavar="IN")
    fix.add_argument("out", metavar="OUT")
    fix.add_argument("--key", help="the entry or prefix to take, such as ema or state_dict.model")
    fix.add_argument("--force", action="store_true", help="replace OUT if it exists")
    fix.set_defaults(run=_fix)

    trace = topics.add_parser("trace", help="work with profiler traces")
    merge = trace.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "merge", help="put traces in one file, each in labelled rows of its own"
    )
    merge.add_argument(
        "traces", nargs="+", metavar="[LABEL=]FILE", help="the label defaults to the file's name"
    )
    merge.add_argument("-o", "--out", required=True, help="the file to write; .gz compresses it")
    merge.add_argument("--force", action="store_true", help="replace OUT if it exists")
    merge.set_defaults(run=_merge)

    for command in (inspect, diff, fix, merge):
        command.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


# Each command imports its topic itself, so that `--help` does not wait for torch.
def _inspect(options: argparse.Namespace) -> Report:
    from torchclinic.checkpoints import inspect

    return inspect(options.file)


def _diff(options: argparse.Namespace) -> Report:
    from torchclinic.checkpoints.inspecting import diff

    return diff(options.first, options.second, keys=(options.key_a, options.key_b))


def _fix(options: argparse.Namespace) -> Report:
    from torchclinic.checkpoints.cleaning import fix

    return fix(options.source, options.out, key=options.key, force=options.force)


def _merge(options: argparse.Namespace) -> Report:
    from torchclinic.profiling import merge_traces

    traces: dict[str, str] = {}
    for argument in options.traces:
        label, _, path = argument.partition("=")
        if not path or Path(argument).exists():  # a file's own name may hold an equals sign
            label, path = Path(argument.removesuffix(".gz")).stem, argument
        while label in traces:
            label += " again"
        traces[label] = path
    merge_traces(traces, options.out, overwrite=options.force)
    message = f"Wrote {options.out}. Open it at https://ui.perfetto.dev or in chrome://tracing."
    return Report([Finding("written", "info", message, names=tuple(traces))], title="Merge")
