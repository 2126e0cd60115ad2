"""One of the methods that a comparison trains, with a folder for each seed."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.progress import Progress
from adaroll_jax.config.config import Config
from adaroll_jax.grpo.trial import check_hooks
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.study.run_log import SEED_FOLDER, RunLog
from adaroll_jax.training.start import train

TUNING_FOLDER = "tuning"


class Arm(NamedTuple):
    """A config, the name of its folder, and the other arguments that `train` is given."""

    name: str
    config: Config
    objects: Mapping[str, Any]

    def check(self, seeds: Sequence[int]) -> None:
        """What would otherwise fail only after the earlier arms had run."""
        name, config = self.name, self.config
        if not isinstance(name, str) or not name.strip(".") or {"/", "\n"} & set(name):
            raise InputError(f"an arm's name is its folder's name, and {name!r} cannot be one")
        if not config.run.eval_every:
            raise InputError(f"{name} never evaluates, so cannot be compared: set Run.eval_every")
        check_hooks(config.objective)
        config.allocation.allocator_class()
        for seed in (min(seeds), max(seeds)):
            config.replace({"Run.seed": seed})

    def as_begun(self, workdir: Path) -> Self:
        """Under the defaults of its stored runs, so that a new seed or rate is like them."""
        config = self.config
        for parent in (workdir, workdir / TUNING_FOLDER):
            for run in parent.glob(f"*/{SEED_FOLDER.format('*')}"):
                if self.name in (run.parent.name, run.parent.name.rpartition("@")[0]):
                    config = RunFolder(run).with_own_defaults(config)
        return self._replace(config=config)

    def at_rate(self, rate: float) -> Self:
        """Its folder names the rate, so a later choice of another overwrites nothing."""
        config = self.config.replace({"Optimizer.learning_rate": rate})
        return self._replace(name=f"{self.name}@{rate!r}", config=config)

    def run(self, seed: int, workdir: Path, changes: Mapping[str, Any] | None = None) -> RunLog:
        """Trains one seed, or resumes it."""
        folder = workdir / self.name / SEED_FOLDER.format(seed)
        others = map(RunFolder, folder.parent.glob(SEED_FOLDER.format("*")))
        if not folder.exists() and any(map(RunFolder.began_under_earlier_auto, others)):
            raise InputError(
                f'The runs in {folder.parent} followed an earlier "auto", so a new seed would not '
                "be like them. Give this arm another name, or use another folder."
            )
        Progress().say(f"{self.name}, seed {seed}")
        train(self.config.replace({"Run.seed": seed, **(changes or {})}), folder, **self.objects)
        log = RunLog.read(folder)
        if log.is_judged_by_teacher:
            raise InputError(f"{self.name} has no reward and no answers, so it has no score")
        if log.gap:
            raise InputError(f"{folder}'s log lacks steps {log.gap}, so costs cannot be added up")
        if not log.ends_as(self.config.run):
            raise InputError(
                f"{folder} has run for {len(log.metrics)} steps, with other Run settings "
                "or until a callback stopped it, and so cannot stand for this config"
            )
        return log
