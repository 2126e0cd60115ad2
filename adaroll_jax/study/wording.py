"""A comparison's figures as tables and sentences, for the terminal and the report alike."""

from typing import Any

from adaroll_jax.study.intervals import MOST_SEEDS, Estimate

Summary = dict[str, Any]  # as `summarise` gives it
Table = list[list[str]]  # a heading, and a row for each arm
UNEQUAL_ROLLOUTS = 0.05  # the relative difference that a verdict mentions
_HEADLINES = ("times_fewer_rollouts", "times_sooner")


def describe(x: Estimate, form: str = ".3f", missing: str = "") -> str:
    """As "0.512 (0.490 to 0.534)"."""
    mean, low, high = (missing if x[end] is None else format(x[end], form) for end in x)
    return mean if x["mean"] is None or x["low"] is None else f"{mean} ({low} to {high})"


def tables(summary: Summary) -> list[Table]:
    """The headline, each figure and the costs, since a single table would be too wide to read."""
    figures = [_figure_table(summary, name) for name in _figures(summary)]
    if len(summary["arms"]) == 1:  # there is no difference or verdict to make room for
        figures = [_side_by_side(figures)]
        return [*figures, _cost_table(summary)]
    return [_headline_table(summary), *figures, _cost_table(summary)]


def table(summary: Summary) -> Table:
    """All of `tables` as one."""
    return _side_by_side(tables(summary))


def verdicts(summary: Summary) -> list[str]:
    """A few sentences for each arm but the baseline, led by pass@1."""
    baseline, paragraphs = summary["baseline"], []
    for name, arm in summary["arms"].items():
        if name == baseline:
            continue
        if not (found := arm["pass@1_verdict"]):
            paragraphs.append(f"{name} shares no seed with {baseline}, so there is no verdict.")
            continue
        lead = "is undecided against" if found == "undecided" else f"is {found} than"
        difference, pairs = describe(arm["pass@1_difference"], "+.3f"), arm["pass@1_pairs"]
        sentences = [
            f"{name} {lead} {baseline}: its pass@1 differs by {difference}, "
            f"over {pairs} paired seed{'s' * (pairs > 1)}."
        ]
        if found == "undecided":
            sentences.append(_what_would_decide(arm))
        if all(arm[x]["mean"] for x in _HEADLINES):
            fewer, sooner = (_times(arm[x]) for x in _HEADLINES)
            sentences.append(
                f"It reaches the target from {fewer} times fewer rollouts, "
                f"and {sooner} times sooner."
            )
        for figure in _figures(summary)[1:]:
            if (other := arm[f"{figure}_verdict"]) not in (None, "undecided"):
                difference = describe(arm[f"{figure}_difference"], "+.3f")
                sentences.append(f"Its {figure} is {other}, by {difference}.")
        ratio = arm["rollouts"] / max(summary["arms"][baseline]["rollouts"], 1)
        if arm["rollouts"] and abs(ratio - 1) > UNEQUAL_ROLLOUTS:
            sentences.append(f"It generated {ratio:.2f} times as many rollouts.")
        paragraphs.append(" ".join(sentences))
    return paragraphs


def tuning_table(tuning: dict[str, Any]) -> Table:
    """Each arm's mean last pass@1 at each learning rate."""
    rows = [["arm", *(f"pass@1 at {rate:g}" for rate in tuning["learning_rates"]), "rate chosen"]]
    for name, arm in tuning["arms"].items():
        cells = ["failed" if x is None else f"{x:.3f}" for x in arm["pass@1"]]
        rows.append([name, *cells, f"{arm['learning_rate']:g}"])
    return rows


def tuning_notes(tuning: dict[str, Any]) -> list[str]:
    seeds, rates = tuning["seeds"], tuning["learning_rates"]
    notes = [f"Learning rates were chosen on other seeds: {', '.join(map(str, seeds))}."]
    for end, rate in (("lowest", rates[0]), ("highest", rates[-1])):
        if names := [name for name, arm in tuning["arms"].items() if arm["learning_rate"] == rate]:
            notes.append(f"The {end} rate was best for {', '.join(names)}, so try one beyond it.")
    return notes


def _side_by_side(parts: list[Table]) -> Table:
    """With each arm's name and seeds once."""
    return [
        rows[0][:2] + [cell for row in rows for cell in row[2:]]
        for rows in zip(*parts, strict=True)
    ]


def _figures(summary: Summary) -> list[str]:
    names = ["pass@1", "pass@8"] + ["reward"] * summary["graded_reward"]
    return [x for x in names if any(arm[x]["mean"] is not None for arm in summary["arms"].values())]


def _times(ratio: Estimate) -> str:
    return "never reached" if ratio["mean"] == 0 else describe(ratio, ".2f", "unknown")


def _headline_table(summary: Summary) -> Table:
    goal = f"{summary['target']:.3f}"
    rows = [["arm", "seeds", f"times fewer rollouts to {goal}", "times sooner", "seconds a run"]]
    for name, arm in summary["arms"].items():
        ratios = ["" if name == summary["baseline"] else _times(arm[x]) for x in _HEADLINES]
        rows.append([name, str(len(arm["seeds"])), *ratios, f"{arm['seconds']:,.1f}"])
    return rows


def _figure_table(summary: Summary, figure: str) -> Table:
    rows = [["arm", "seeds", figure, "paired difference", "verdict"]]
    for name, arm in summary["arms"].items():
        found, needed = arm[f"{figure}_verdict"], arm[f"{figure}_seeds_to_decide"]
        rows.append(
            [
                name,
                str(len(arm["seeds"])),
                describe(arm[figure]),
                describe(arm[f"{figure}_difference"], "+.3f") if found else "",
                f"{found} (about {needed} seeds)" if needed else found or "",
            ]
        )
    return rows if len(rows) > 2 else [row[:3] for row in rows]


def _cost_table(summary: Summary) -> Table:
    goals = [f"{cost} to {summary['target']:.3f}" for cost in ("rollouts", "tokens")]
    return [["arm", "seeds", "rollouts", "mixed groups", *goals]] + [
        [
            name,
            str(len(arm["seeds"])),
            f"{arm['rollouts']:,}",
            describe(arm["mixed_groups"] | {"low": None}, ".0%"),
            *(describe(arm[f"{x}_to_target"], ",", "never") for x in ("rollouts", "tokens")),
        ]
        for name, arm in summary["arms"].items()
    ]


def _what_would_decide(arm: dict[str, Any]) -> str:
    if arm["pass@1_pairs"] < 2:
        return "One seed gives no interval: run three or more."
    if needed := arm["pass@1_seeds_to_decide"]:
        return f"If that difference is real, about {needed} seeds in all would decide it."
    return f"Not even {MOST_SEEDS:,} seeds would be likely to decide a difference so small."
