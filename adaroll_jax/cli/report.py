"""`adaroll report`."""

import argparse
from typing import Any

from adaroll_jax.cli import options


def register(commands: Any) -> None:
    summary = "Write one self-contained HTML page about runs or comparisons."
    parser = commands.add_parser("report", help=summary, description=summary)
    add = parser.add_argument
    add(
        "folders",
        metavar="DIR",
        nargs="+",
        help="a --workdir of train or compare; the baseline first",
    )
    add("--out", metavar="FILE", default="report.html", help="default: report.html")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    out = options.output_file("--out", arguments.out, (".html", ".htm"))
    assert out

    from adaroll_jax.base.paths import write_text
    from adaroll_jax.study.history import find_arms
    from adaroll_jax.study.report import render_report
    from adaroll_jax.study.tuning import find_tunings

    page = render_report(find_arms(arguments.folders), find_tunings(arguments.folders))
    out.parent.mkdir(parents=True, exist_ok=True)
    write_text(out, page.encode(errors="replace").decode())  # text may hold half a surrogate pair
    print(out)
