"""From the study's run folders to tiny.json, its tables and its figure."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from adaroll_jax.study import charts
from adaroll_jax.study.history import History
from adaroll_jax.study.statistics import describe, summarise
from experiments.study.plan import MAIN, REMEDIES, VARIANTS, WIDE, testing_jobs, tuning_results

PLOTTED = ["uniform", "mixed", "uniform-2x", "uniform+wide", "sum_advantage"]


def write_summary(workdir: Path, out: Path, picture: Path) -> dict[str, Any]:
    tuned = tuning_results(workdir)
    runs: dict[str, dict[str, list[History]]] = {}
    rates: dict[str, float] = {}
    for job in testing_jobs(tuned):
        runs.setdefault(job.stage, {}).setdefault(job.arm, []).append(
            History.read(job.folder(workdir))
        )
        rates.setdefault(job.arm, job.rate)

    def of(stage: str, *arms: str) -> dict[str, Any]:
        return summarise({arm: runs[stage][arm] for arm in arms or runs[stage]})

    summary = {
        "tuning": tuned,
        "rates": rates,
        "main": of("main"),
        "wide": of("main", *WIDE),
        "long": of("long"),
        "coverage": of("coverage"),
        "coverage_with_maxrl": of("coverage", "uniform+maxrl", "solved+maxrl"),
        "variants": {x: of("variants", f"uniform+{x}", f"mixed+{x}") for x in VARIANTS},
    }
    rounded = json.loads(json.dumps(summary), parse_float=lambda x: round(float(x), 5))
    out.write_text(json.dumps(rounded).replace('}, "', '},\n"') + "\n")  # a line a figure

    figure = Figure(figsize=(9, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    arms = {arm: [run for run in runs["main"][arm] if run.seed < 25] for arm in PLOTTED}
    charts.learning_curves(left, arms, "rollouts")
    charts.mixed_groups(right, arms)
    figure.legend(handles=list(left.lines), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(picture, dpi=100)
    return summary


def tables(summary: dict[str, Any]) -> Iterator[list[list[str]]]:
    """Each has its heading first."""

    def results(part: dict[str, Any], arms: list[str]) -> list[list[str]]:
        rows = [
            [
                "Arm",
                "Rate",
                "Seeds",
                "pass@1",
                "Difference",
                "pass@8",
                "With a gradient",
                "Thousand rollouts to " + f"{part['target']:.3f}",
            ]
        ]
        for name in arms:
            arm = part["arms"][name]
            thousands = {k: x and x / 1000 for k, x in arm["rollouts_to_target"].items()}
            rows.append(
                [
                    f"`{name}`",
                    f"{summary['rates'][name]:g}",
                    str(len(arm["seeds"])),
                    _plus_minus(arm["pass@1"]),
                    _plus_minus(arm["pass@1_difference"], "+") * (name != part["baseline"]),
                    _plus_minus(arm["pass@8"]),
                    f"{arm['mixed_groups']['mean']:.0%}",
                    describe(thousands, ".0f", "never"),
                ]
            )
        return rows

    main = summary["main"]
    yield results(main, MAIN)
    for figure in ("pass@1_by_level", "pass@8_by_level"):
        levels = main["arms"]["uniform"][figure]
        yield [["Arm", *(f"Level {level}" for level in levels)]] + [
            [f"`{arm}`", *(_plus_minus(x, digits=2) for x in main["arms"][arm][figure].values())]
            for arm in MAIN
        ]
    yield results(main, REMEDIES + WIDE)
    yield results(summary["long"], list(summary["long"]["arms"]))
    yield [["Arm", "pass@1", "Difference", "pass@8", "Difference"]] + [
        [f"`{name}`"]
        + [
            cell
            for figure in ("pass@1", "pass@8")
            for cell in (
                _plus_minus(arm[figure]),
                _plus_minus(arm[f"{figure}_difference"], "+") * (name != "uniform"),
            )
        ]
        for name, arm in summary["coverage"]["arms"].items()
    ]
    yield [["Variant", "Uniform", "With `mixed`", "Difference"]] + [
        [
            f"`{name}`",
            *map(_plus_minus, (x["pass@1"], y["pass@1"])),
            _plus_minus(y["pass@1_difference"], "+"),
        ]
        for name, part in summary["variants"].items()
        for x, y in [part["arms"].values()]
    ]


def _plus_minus(x: dict[str, float], sign: str = "", digits: int = 3) -> str:
    return f"{x['mean']:{sign}.{digits}f} ± {x['high'] - x['mean']:.{digits}f}"
