"""Write one self-contained HTML page about runs or comparisons."""

import argparse

from adaroll_jax.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folders", metavar="DIR", nargs="+", help="workdirs of train or compare; the baseline first"
    )
    add("--out", metavar="FILE", default="report.html", help="default: report.html")


def run(arguments: argparse.Namespace) -> None:
    out = options.output_file("--out", arguments.out, (".html", ".htm"))
    assert out

    from adaroll_jax.study.report import write_report

    write_report(arguments.folders, out)
    print(out)
