"""One HTML page, with nothing to fetch and no script."""

import base64
import importlib.resources
import io
import itertools
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from adaroll_jax.base.paths import any_path, write_text
from adaroll_jax.runs.records import read_record
from adaroll_jax.study import charts, wording
from adaroll_jax.study.findings import findings, findings_of_arm
from adaroll_jax.study.run_log import TUNING_FILE, ArmLogs, RunLog, find_arms
from adaroll_jax.study.statistics import summarise

Chart = Callable[[Axes, ArmLogs], None]
CHARTS: dict[str, Chart] = {
    "Reward against rollouts": charts.rewards,
    "pass@1 against rollouts": partial(charts.learning_curves, cost="rollouts"),
    "pass@1 against time": partial(charts.learning_curves, cost="seconds"),
    "pass@8 against rollouts": partial(charts.learning_curves, cost="rollouts", figure="pass@8"),
    "Group size against difficulty": charts.group_sizes,
    "Groups whose rewards differ": charts.mixed_groups,
}
# By their name in metrics.jsonl: a title and a unit.
FIGURES = {
    "teacher_kl": ("KL divergence from the teacher (teacher_kl)", "nats a token"),
    "entropy": ("Entropy", "nats a token"),
    "grad_norm": ("Gradient norm", "before clipping"),
    "clipped_tokens": ("Clipped tokens", "share of trained tokens"),
    "completion_length": ("Completion length", "tokens a rollout"),
    "cut_off": ("Responses cut off", "share of rollouts"),
    "kl": ("KL divergence from step 0", "nats a token"),
    "turns": ("Turns", "turns a rollout"),
    "reward": ("Reward in training", "mean of the rollouts"),
}
COUNTS = {  # each is drawn for a rollout
    "tool_calls": "Tool calls",
    "malformed_calls": "Malformed calls",
    "unknown_tools": "Calls to unknown tools",
    "tool_errors": "Tool errors",
    "tool_timeouts": "Tool timeouts",
    "failed_agents": "Agents that failed",
    "unfinished_episodes": "Unfinished episodes",
}
STEPS_SHOWN = 3  # of the training rollouts: the first, one from the middle, and the last


def write_report(folders: Sequence[str], out: Path) -> None:
    """Of the runs or comparisons in `folders`."""
    arms = find_arms(folders)
    # Wording a tuning reads each of its entries, and so checks it.
    tunings = [read_record(any_path(x) / TUNING_FILE, wording.tuning_results) for x in folders]
    page = render_report(arms, [tuning for tuning in tunings if tuning])
    out.parent.mkdir(parents=True, exist_ok=True)
    write_text(out, page.encode(errors="replace").decode())  # text may hold half a surrogate pair


def render_report(arms: ArmLogs, tunings: Sequence[dict[str, Any]] = ()) -> str:
    finished = {name: [run for run in runs if run.finished] for name, runs in arms.items()}
    unfinished = [
        f"{name} (seed {run.seed}, at step {run.last_step})"
        for name, runs in arms.items()
        for run in runs
        if not run.finished
    ]
    drawn = {name: finished[name] or runs for name, runs in arms.items()}
    # Without a reward, there is no score for a verdict.
    finished = {name: x for name, x in finished.items() if x and not x[0].is_judged_by_teacher}
    summary = summarise(finished) if finished else None
    settings = {name: runs[0].settings for name, runs in arms.items()}
    first = next(iter(settings.values()))
    differing = [
        k for k in first if k != "Run.seed" and any(x[k] != first[k] for x in settings.values())
    ]
    diagnostics, all_zero = _diagnostic_charts(arms)
    template = importlib.resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        arms={name: _details(runs) for name, runs in arms.items()},
        overview=_overview(arms),
        origins={name: runs[0].started_from for name, runs in arms.items() if runs[0].started_from},
        verdicts=wording.verdicts(summary) if summary else [],
        tables=wording.tables(summary) if summary else [],
        tunings=list(map(wording.tuning_results, tunings)),
        unfinished=unfinished,
        legend=list(zip(arms, charts.line_styles(), strict=False)),
        charts={title: _picture(draw, drawn) for title, draw in CHARTS.items()},
        diagnostics={title: _picture(draw, arms) for title, draw in diagnostics.items()},
        all_zero=all_zero,
        settings=settings,
        differing=differing,
        turns=_turns,
    )


def _overview(arms: ArmLogs) -> list[list[str]]:
    """A row for each arm. Its scores are means over its seeds."""
    rows = [["run", "score", "before", "after", "model", "strategy", "learning rate", "success"]]
    for name, runs in arms.items():
        settings, evaluated = runs[0].settings, [run for run in runs if run.evaluations]
        strategy = settings["Allocation.strategy"]
        followed = [row.get("allocator", strategy) for row in runs[0].metrics[-1:]]
        strategy += "".join(f" ({rule} at the end)" for rule in followed if rule != strategy)
        figure = "pass@1" if all(run.has_pass_rates for run in evaluated) else "reward"
        if all(run.is_judged_by_teacher for run in evaluated):
            figure = "teacher_kl"
        scores, success = ["not evaluated", "", ""], "not known"
        if evaluated:
            ends = ([run.evaluations[at].get(figure) or 0 for run in evaluated] for at in (0, -1))
            steps = (evaluated[0].evaluations[at]["step"] for at in (0, -1))
            means = (
                f"{statistics.mean(x):.3f} (step {n})" for x, n in zip(ends, steps, strict=True)
            )
            scores = [f"held-out {figure}", *means]
            if figure == "pass@1":
                named = f" “{evaluated[0].deciding}”" if evaluated[0].deciding else ""
                success = f"the reward{named} reaches 1"
        rate = str(settings["Optimizer.learning_rate"])
        rows.append([name, *scores, settings["Model.source"], strategy, rate, success])
    return rows


def _diagnostic_charts(arms: ArmLogs) -> tuple[dict[str, Chart], list[str]]:
    """The charts by title, and the titles of the figures that are left out for being always 0."""
    runs = [run for seeds in arms.values() for run in seeds]
    figures = FIGURES | {name: (title, "for each rollout") for name, title in COUNTS.items()}
    if len(rewards := dict.fromkeys(name for run in runs for name in run.reward_names)) > 1:
        figures |= {name: (name, "mean before weighting") for name in rewards}
    drawn: dict[str, Chart] = {}
    all_zero = []
    for name, (title, unit) in figures.items():
        logged = [run.series(name)[1] for run in runs]
        if any(values.any() for values in logged):
            drawn[title] = partial(charts.by_step, name=name, unit=unit, per_rollout=name in COUNTS)
        elif any(values.size for values in logged):
            all_zero.append(title)
    return drawn, all_zero


def _details(runs: list[RunLog]) -> dict[str, Any]:
    """An arm's findings, and the rollouts and questions of the seed that has the most findings."""
    run = max(runs, key=lambda run: len(findings(run)))
    return {
        "seeds": len(runs),
        "findings": findings_of_arm(runs),
        "run": run,
        "beliefs": _picture(charts.beliefs, run) if run.beliefs and run.has_pass_rates else None,
        "training_samples": _of_some_steps(run.training_samples, STEPS_SHOWN),
        "samples": _of_some_steps(run.samples, 2),
    }


def _turns(sample: dict[str, Any]) -> list[tuple[str, str]]:
    """Each role and its text, from the first reply on, since the question has its own column."""
    turns = [(x["role"], x["content"]) for x in sample.get("transcript") or []]
    replies = list(itertools.dropwhile(lambda turn: turn[0] != "assistant", turns))
    return replies or [("", sample["response"])]


def _of_some_steps(rows: list[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    """The rows of the first step, the last, and those nearest to even distances between them."""
    if not (steps := sorted({row["step"] for row in rows})):
        return []
    wanted = [steps[0] + (steps[-1] - steps[0]) * n / (count - 1) for n in range(count)]
    kept = {min(steps, key=lambda step: abs(step - x)) for x in wanted}
    return [row for row in rows if row["step"] in kept]


def _picture(draw: Callable[[Axes, Any], None], data: ArmLogs | RunLog) -> str | None:
    """An SVG file in base64; None if there is nothing to draw. The page itself has the legend."""
    figure = Figure(figsize=(4.8, 3.1))
    axes = figure.subplots(gridspec_kw={"left": 0.19, "right": 0.96, "bottom": 0.16, "top": 0.94})
    draw(axes, data)
    if not any(line.get_xydata().size for line in axes.lines):  # type: ignore[union-attr]
        return None
    axes.grid(alpha=0.25)
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # text as text is smaller than as curves
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return base64.b64encode(file.getvalue()).decode()
