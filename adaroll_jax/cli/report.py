"""`adaroll report`."""

import argparse
from typing import Any

from adaroll_jax.cli import options


def register(commands: Any) -> None:
    summary = "Write one self-contained HTML page about runs or comparisons."
    parser = commands.add_parser("report", help=summary, description=summary)
    add = parser.add_argument
    add(
        "folders", metavar="DIR", nargs="+", help="workdirs of train or compare; the baseline first"
    )
    add("--out", metavar="FILE", default="report.html", help="default: report.html")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    out = options.output_file("--out", arguments.out, (".html", ".htm"))
    assert out

    from adaroll_jax.study.report import write_report

    write_report(arguments.folders, out)
    print(out)
