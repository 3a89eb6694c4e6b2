"""The commands that serve a class: init, lab, doctor and answers."""

import argparse
from typing import Any

from torchclinic.report import Report


def add_to(topics: Any, with_json: argparse.ArgumentParser) -> None:
    init = topics.add_parser("init", parents=[with_json], help="write a fresh copy of the workbook")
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
    lab.set_defaults(run=_lab, passes_options_on=True)

    doctor = topics.add_parser(
        "doctor", parents=[with_json], help="check this machine before a class"
    )
    doctor.add_argument("--no-ray", action="store_true", help="do not try to start Ray")
    doctor.set_defaults(run=_doctor, satisfied=lambda report: report.ok)

    answers = topics.add_parser("answers", help="print the answer key, as Markdown")
    answers.add_argument("chapter", nargs="?", metavar="CHAPTER", help="default: all")
    answers.set_defaults(run=_answers)


def _init(options: argparse.Namespace) -> Report:
    from torchclinic.course.workbook import init

    return init(options.folder, source=options.source, outputs=options.outputs)


def _lab(options: argparse.Namespace) -> Report:
    from torchclinic.course.lab import lab

    return lab(options.folder, options.others)


def _doctor(options: argparse.Namespace) -> Report:
    from torchclinic.course.doctor import doctor

    return doctor(with_ray=not options.no_ray)


def _answers(options: argparse.Namespace) -> str:
    from torchclinic.course.exercises import answer_key

    return answer_key(options.chapter)
