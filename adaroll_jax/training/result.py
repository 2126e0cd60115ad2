"""What `train` returns."""

import functools
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from adaroll_jax.base.errors import check_name
from adaroll_jax.inference.language_model import LanguageModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Result:
    """A run's logs and its model.

    Attributes:
        metrics: a dict for each step, as in metrics.jsonl.
        evaluations: a dict for each evaluation, as in eval.jsonl.
        warm_start: a dict for each step of fine-tuning, as in warm_start.jsonl.
    """

    metrics: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]
    load_model: InitVar[Callable[[], LanguageModel] | None] = None
    warm_start: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self, load_model: Callable[[], LanguageModel] | None) -> None:
        self.__dict__["_load"] = load_model  # not a field, so the result stays plain data

    def __repr__(self) -> str:
        return f"Result({len(self.metrics)} steps, {len(self.evaluations)} evaluations)"

    @functools.cached_property
    def model(self) -> LanguageModel:
        """The model of the last step.

        It is read from the checkpoint on first use, so a list of results holds no weights.
        """
        return self.__dict__["_load"]()

    def plot(self, figure: str = "reward", ax: "Axes | None" = None) -> "Axes":
        """Draws a figure of the logs against the step, in training and on the held-out rows."""
        import matplotlib.pyplot as plt

        logs = {"training": self.metrics, "held out": self.evaluations}
        rows = [row for log in logs.values() for row in log]
        check_name("figure", figure, {k: x for r in rows for k, x in r.items() if _is_number(x)})
        ax = ax or plt.subplots(layout="constrained")[1]
        for (label, log), style in zip(logs.items(), ("-", "o-"), strict=True):
            if points := [(row["step"], row[figure]) for row in log if _is_number(row.get(figure))]:
                ax.plot(*zip(*points, strict=True), style, label=label)
        ax.set_xlabel("step")
        ax.set_ylabel(figure, parse_math=False)
        ax.legend()
        return ax


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)
