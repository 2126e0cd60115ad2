"""A comparison's figures as tables and sentences, for the terminal and the report alike."""

import textwrap
from collections.abc import Callable
from functools import partial
from typing import Any

from adaroll_jax.base.tables import aligned
from adaroll_jax.study.statistics import MOST_SEEDS, Estimate

Summary = dict[str, Any]  # as `summarise` gives it
Table = list[list[str]]  # a heading, and a row for each arm
LINE_WIDTH = 100
UNEQUAL_ROLLOUTS = 0.05  # the relative difference that a verdict mentions
_HEADLINES = ("times_fewer_rollouts", "times_sooner")


def describe(x: Estimate, form: str = ".3f", missing: str = "") -> str:
    """As "0.512 (0.490 to 0.534)"."""
    mean, low, high = (missing if x[end] is None else format(x[end], form) for end in x)
    return mean if x["mean"] is None or x["low"] is None else f"{mean} ({low} to {high})"


def as_text(summary: Summary) -> str:
    """All of a comparison, for the terminal."""
    shown = tables(summary)
    notes = [f"Brackets are 95% intervals over seeds. Differences are from {summary['baseline']}."]
    if "tuning" in summary:
        rates, note = tuning_results(summary["tuning"])
        shown.append(rates)
        notes.append(note)
    for name, arm in summary["arms"].items():
        found = [
            f"{x['title']} ({len(x['seeds'])} of {len(arm['seeds'])} seeds)."
            for x in arm.get("findings", [])
        ]
        if found:
            notes.append(f"In {name}: {' '.join(found)} `adaroll report` says more.")
    paragraphs = [textwrap.fill(x, LINE_WIDTH) for x in notes + verdicts(summary)]
    return "\n\n".join([*("\n".join(aligned(rows)) for rows in shown), *paragraphs])


def tables(summary: Summary) -> list[Table]:
    """The headline, each figure and the costs, since a single table would be too wide to read."""
    arms, baseline, goal = summary["arms"], summary["baseline"], f"{summary['target']:.3f}"

    def table(heading: list[str], cells: Callable[[dict[str, Any]], list[str]]) -> Table:
        rows = [[name, str(len(arm["seeds"])), *cells(arm)] for name, arm in arms.items()]
        return [["arm", "seeds", *heading], *rows]

    def headline(arm: dict[str, Any]) -> list[str]:
        is_compared = arm is not arms[baseline] and not arm.get("incomparable")
        ratios = [_times(arm[x]) if is_compared else "" for x in _HEADLINES]
        return [*ratios, f"{arm['seconds']:,.1f}"]

    figures = _figures(summary)
    costs = table(["rollouts", "mixed groups", f"rollouts to {goal}", f"tokens to {goal}"], _costs)
    if len(arms) == 1:  # there is no difference or verdict to make room for
        return [table(figures, lambda arm: [describe(arm[x]) for x in figures]), costs]
    return [
        table([f"speed-up to {goal}, in rollouts", "in time", "seconds a run"], headline),
        *(
            table([x, "paired difference", "verdict"], partial(_against_baseline, x))
            for x in figures
        ),
        costs,
    ]


def verdicts(summary: Summary) -> list[str]:
    """A few sentences for each arm but the baseline, led by the figure that judges them."""
    baseline, paragraphs, by = summary["baseline"], [], summary.get("judged_by", "pass@1")
    for name, arm in summary["arms"].items():
        if name == baseline:
            continue
        if cause := arm.get("incomparable"):
            paragraphs.append(f"{name} has no verdict against {baseline}, because {cause}.")
            continue
        if not (found := arm[f"{by}_verdict"]):
            paragraphs.append(f"{name} shares no seed with {baseline}, so there is no verdict.")
            continue
        lead = "is undecided against" if found == "undecided" else f"is {found} than"
        difference, pairs = describe(arm[f"{by}_difference"], "+.3f"), arm[f"{by}_pairs"]
        sentences = [
            f"{name} {lead} {baseline}: its {by} differs by {difference}, "
            f"over {pairs} paired seed{'s' * (pairs > 1)}."
        ]
        if found == "undecided":
            sentences.append(_what_would_decide(arm, by))
        if all(arm[x]["mean"] for x in _HEADLINES):
            fewer, sooner = (_times(arm[x]) for x in _HEADLINES)
            sentences.append(
                f"To reach the target, {baseline} needs {fewer} times as many rollouts, "
                f"and takes {sooner} times as long."
            )
            if (tokens := arm.get("times_fewer_tokens", {})).get("mean"):
                sentences.append(f"It generates {_times(tokens)} times as many tokens.")
        for figure in (x for x in _figures(summary) if x != by):
            if (other := arm[f"{figure}_verdict"]) not in (None, "undecided"):
                difference = describe(arm[f"{figure}_difference"], "+.3f")
                sentences.append(f"Its {figure} is {other}, by {difference}.")
        ratio = arm["rollouts"] / max(summary["arms"][baseline]["rollouts"], 1)
        if arm["rollouts"] and abs(ratio - 1) > UNEQUAL_ROLLOUTS:
            sentences.append(f"It generated {ratio:.2f} times as many rollouts.")
        paragraphs.append(" ".join(sentences))
    return paragraphs


def tuning_results(tuning: dict[str, Any]) -> tuple[Table, str]:
    """Each arm's mean last pass@1 at each learning rate, and a note on the choice."""
    seeds, rates = tuning["seeds"], tuning["learning_rates"]
    figure = tuning.get("judged_by", "pass@1")
    rows = [["arm", *(f"{figure} at {rate:g}" for rate in rates), "rate chosen"]]
    for name, arm in tuning["arms"].items():
        cells = ["failed" if x is None else f"{x:.3f}" for x in arm[figure]]
        rows.append([name, *cells, f"{arm['learning_rate']:g}"])
    note = f"Learning rates were chosen on other seeds: {', '.join(map(str, seeds))}."
    for end, rate in (("lowest", rates[0]), ("highest", rates[-1])):
        if names := [name for name, arm in tuning["arms"].items() if arm["learning_rate"] == rate]:
            note += f" The {end} rate was best for {', '.join(names)}, so try one beyond it."
    return rows, note


def _figures(summary: Summary) -> list[str]:
    names = ["pass@1", "pass@8"] + ["reward"] * summary["graded_reward"]
    return [x for x in names if any(arm[x]["mean"] is not None for arm in summary["arms"].values())]


def _times(ratio: Estimate) -> str:
    return "never reached" if ratio["mean"] == 0 else describe(ratio, ".2f", "unknown")


def _against_baseline(figure: str, arm: dict[str, Any]) -> list[str]:
    found, needed = arm[f"{figure}_verdict"], arm[f"{figure}_seeds_to_decide"]
    return [
        describe(arm[figure]),
        describe(arm[f"{figure}_difference"], "+.3f") if found else "",
        f"{found} (about {needed} seeds)" if needed else found or "",
    ]


def _costs(arm: dict[str, Any]) -> list[str]:
    never = "" if arm.get("incomparable") else "never"
    return [
        f"{arm['rollouts']:,}",
        describe(arm["mixed_groups"] | {"low": None}, ".0%"),
        *(describe(arm[f"{x}_to_target"], ",", never) for x in ("rollouts", "tokens")),
    ]


def _what_would_decide(arm: dict[str, Any], figure: str) -> str:
    if arm[f"{figure}_pairs"] < 2:
        return "One seed gives no interval: run three or more."
    if needed := arm[f"{figure}_seeds_to_decide"]:
        return f"If that difference is real, about {needed} seeds in all would decide it."
    return f"Not even {MOST_SEEDS:,} seeds would be likely to decide a difference so small."
