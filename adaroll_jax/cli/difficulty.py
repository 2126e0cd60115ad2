"""Count the attempts that a model needs to first solve each question, and fit a prior."""

import argparse
import json
from pathlib import Path

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.paths import user_path, write_text
from adaroll_jax.cli import options, sampling_options

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sampling_options.add_arguments(parser, default_split="train")
    add = parser.add_argument
    add("--out", metavar="FILE", required=True, help=".csv, .tsv or .jsonl, for `adaroll simulate`")
    add("--plot", metavar="FILE", help=f"draw the attempts: {', '.join(options.PICTURES)}")
    add("--until-success", action="store_true", help="start no rollout for a solved question")


def run(arguments: argparse.Namespace) -> None:
    out = options.output_file("--out", arguments.out, [*_SEPARATORS, ".jsonl"])
    plot = options.output_file("--plot", arguments.plot, options.PICTURES)
    assert out
    if arguments.data and out == user_path(arguments.data).resolve():
        raise InputError("--out would overwrite the file that --data names")
    sampling, cap = sampling_options.evaluation(arguments), arguments.samples

    from adaroll_jax.inference import difficulty
    from adaroll_solver import fit_prior

    rows: list[difficulty.Attempts] = []
    for batch in sampling.run(until_success=arguments.until_success):
        rows += difficulty.attempts_by_question(batch)
        questions = zip(rows, sampling.task.questions, strict=False)
        # Each batch, so that a run that is stopped keeps what it has measured.
        _write(out, [{"row": question.number, **row._asdict()} for row, question in questions])

    sampling.warn_of_faults()
    rows = [row for row in rows if row.attempts]
    if not rows:
        raise InputError("no rollout could be graded: check Data.reward")
    successes, attempts, _ = zip(*rows, strict=True)
    can_fit = max(attempts) > 1 and 0 < sum(successes) < sum(attempts)
    prior = fit_prior(successes, attempts) if can_fit else None
    shares = difficulty.shares(rows, cap)
    if plot:
        plot.parent.mkdir(parents=True, exist_ok=True)
        title = f"{Path(arguments.model).name} on {Path(arguments.data or 'held-out rows').name}"
        difficulty.plot(rows, cap, prior, title).savefig(plot, dpi=150)

    if arguments.json:
        report = {"questions": len(rows), "samples": cap, **sampling.faults, **shares}
        print(json.dumps(report | {"prior": prior and [prior.alpha, prior.beta]}))
        return
    print(f"{len(rows)} questions, up to {cap} attempts each. The first success comes")
    labels = ["at attempt 1", f"at {difficulty.MANY} or later", f"after {cap}, if ever"]
    for label, x in zip(labels, shares.values(), strict=True):
        if x:
            print(
                f"  {label:<20}{x['share']:7.2%}  (95% interval {x['low']:.1%} to {x['high']:.1%})"
            )
    if prior:
        print('To train with the fitted prior, set\n  Allocation.strategy = "adaroll"')
        print(f"  Allocation.prior = ({prior.alpha:.4g}, {prior.beta:.4g})")
    else:
        print("No prior is fitted: that needs repeated attempts, and both successes and failures.")


def _write(path: Path, rows: list[dict[str, int | None]]) -> None:
    if separator := _SEPARATORS.get(path.suffix.lower()):
        table = [rows[0], *(["" if x is None else x for x in row.values()] for row in rows)]
        lines = [separator.join(map(str, cells)) for cells in table]
    else:
        lines = list(map(json.dumps, rows))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, "\n".join(lines) + "\n")
