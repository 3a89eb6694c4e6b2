"""The `torchclinic` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from torchclinic import __version__
from torchclinic._text import printable
from torchclinic.report import ClinicError, Finding, Report

UNSATISFIED, REFUSED = 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _parser()
    options, unknown = parser.parse_known_args(arguments)
    options.for_jupyter = unknown
    if unknown and options.run is not _lab:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        report: Report | str = options.run(options)
    except ClinicError as error:
        if options.json:
            print(json.dumps({"ok": False, "error": str(error)}))
        print(f"torchclinic: {printable(str(error))}", file=sys.stderr)
        return REFUSED
    text = str(report)
    if options.json and isinstance(report, Report):
        text = json.dumps(report.to_dict(), indent=2)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return 0 if options.satisfied(report) else UNSATISFIED


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="torchclinic", description="Diagnostics for PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    parser.set_defaults(satisfied=lambda report: True, json=False)
    topics = parser.add_subparsers(required=True, metavar="COMMAND")
    init = topics.add_parser("init", help="write a fresh copy of the workbook")
    init.add_argument("folder", metavar="DIR", help="files that are there already are kept")
    init.add_argument("--source", metavar="URL", help="the git URL that Colab installs from")
    init.add_argument("--outputs", action="store_true", help="keep the cells' saved outputs")
    init.set_defaults(run=_init)

    lab = topics.add_parser(
        "lab",
        help="open the workbook in JupyterLab",
        epilog="Other options, such as --port=8889, go to JupyterLab.",
    )
    lab.add_argument("folder", nargs="?", metavar="DIR", help="default: here, or ./torch-clinic")
    lab.set_defaults(run=_lab)

    doctor = topics.add_parser("doctor", help="check this machine before a class")
    doctor.add_argument("--no-ray", action="store_true", help="do not try to start Ray")
    doctor.set_defaults(run=_doctor, satisfied=lambda report: report.ok)

    answers = topics.add_parser("answers", help="print the answer key, as Markdown")
    answers.add_argument("chapter", nargs="?", metavar="CHAPTER", help="default: all")
    answers.set_defaults(run=_answers)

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
    diff.set_defaults(run=_diff, satisfied=lambda report: report.findings[0].code == "same")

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

    explain = topics.add_parser(
        "explain",
        help="explain the PyTorch errors in a log",
        epilog="Exit status: 0 if an error was explained, 1 if none is known, 2 on any error.",
    )
    explain.add_argument("log", nargs="?", default="-", metavar="LOG", help="default: stdin")
    explain.set_defaults(run=_explain, satisfied=lambda report: not report.ok)

    for command in (inspect, diff, fix, merge, explain, init, doctor):
        command.add_argument("--json", action="store_true", help="print the report as JSON")
    return parser


# Each command imports its topic itself, so that `--help` does not wait for torch.
def _init(options: argparse.Namespace) -> Report:
    from torchclinic.course.workbook import init

    return init(options.folder, source=options.source, outputs=options.outputs)


def _lab(options: argparse.Namespace) -> Report:
    from torchclinic.course.commands import lab

    return lab(options.folder, options.for_jupyter)


def _doctor(options: argparse.Namespace) -> Report:
    from torchclinic.course.commands import doctor

    return doctor(with_ray=not options.no_ray)


def _answers(options: argparse.Namespace) -> str:
    from torchclinic.course.exercises import answer_key

    return answer_key(options.chapter)


def _inspect(options: argparse.Namespace) -> Report:
    from torchclinic.checkpoints import inspect

    return inspect(options.file)


def _diff(options: argparse.Namespace) -> Report:
    from torchclinic.checkpoints.inspecting import diff

    return diff(options.first, options.second, keys=(options.key_a, options.key_b))


def _fix(options: argparse.Namespace) -> Report:
    from torchclinic.checkpoints.cleaning import fix

    return fix(options.source, options.out, key=options.key, force=options.force)


def _explain(options: argparse.Namespace) -> Report:
    from torchclinic.errors import explain

    try:
        data = sys.stdin.buffer.read() if options.log == "-" else Path(options.log).read_bytes()
    except OSError as error:
        raise ClinicError(
            f"Cannot read {options.log} ({error.strerror}). Give a log file, or pipe the text in."
        ) from None
    is_wide = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # PowerShell redirects to UTF-16
    return explain(data.decode("utf-16" if is_wide else "utf-8", "replace"))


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
    message = f"Wrote {options.out}. Open it at https://ui.perfetto.dev or in Chrome DevTools."
    return Report([Finding("written", "info", message, names=tuple(traces))], title="Merge")
