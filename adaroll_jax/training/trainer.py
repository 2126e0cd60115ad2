"""The parts of a run, made from its config and joined."""

import logging
from collections.abc import Callable
from functools import partial

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.migrations import EARLIER_DEFAULTS
from adaroll_jax.base.progress import Progress
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.base.signals import Signals
from adaroll_jax.config.allocation import name_of
from adaroll_jax.config.components import (
    NO_OBJECTS,
    Objects,
    allocator_of,
    check_objective,
    follows_schedule,
    optimizer_of,
    why_groups_are_needed,
)
from adaroll_jax.config.config import Config
from adaroll_jax.config.idle_settings import idle_settings
from adaroll_jax.config.rewards import make_rewards, make_rules, named_weights
from adaroll_jax.data.demonstrations import Demonstrations
from adaroll_jax.data.earlier_rules import readers_of
from adaroll_jax.data.question import Question
from adaroll_jax.data.sources import Source
from adaroll_jax.data.splits import split_questions
from adaroll_jax.data.task import Task
from adaroll_jax.grpo.update import Update
from adaroll_jax.inference.held_out import HeldOut
from adaroll_jax.model.base_model import open_model
from adaroll_jax.model.mesh import make_mesh, sampling_mesh
from adaroll_jax.model.network import Params
from adaroll_jax.model.settings import TEXT_VERSION
from adaroll_jax.model.source_adapter import SourceAdapter
from adaroll_jax.rewards.calls import Calls
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.lineage import Lineage
from adaroll_jax.sampling.sampler import Sampler, made_engine
from adaroll_jax.training.collect import Collector
from adaroll_jax.training.handover import Handover
from adaroll_jax.training.origin import Start
from adaroll_jax.training.warm_start import WarmStarter, answers_of
from adaroll_solver import Allocator
from adaroll_solver.allocation.auto import Auto
from adaroll_solver.allocation.uniform import Uniform

logger = logging.getLogger(__name__)


class Trainer:
    """Making one reads and checks every input, and writes nothing."""

    def __init__(
        self,
        config: Config,
        objects: Objects = NO_OBJECTS,
        reuse: Reuse | None = None,
        text_version: int = TEXT_VERSION,
        revision: str | None = None,
        inherited: frozenset[str] = frozenset(),
        start: Start | None = None,
        kept: SourceAdapter | None = None,
    ) -> None:
        """`inherited` are the rows that the runs before a branch trained on."""
        self.objects, self.text_version, self.signals = objects, text_version, Signals()
        self._reuse = reuse = reuse or Reuse()
        allocator, data = allocator_of(config, objects), config.data
        check_objective(config.objective, objects.advantage)
        calls = Calls(data.reward_workers, self.signals)
        rules = make_rules(data, calls, objects.tools, objects.environment)
        self.rewards = make_rewards(data, objects.rewards, calls, rules)
        if isinstance(allocator, Auto):
            weights = named_weights(data.reward_weights, self.rewards.functions)
            count = sum(weights.get(x, 1) != 0 for x in self.rewards.by_name)
            count = count if self.rewards.success else len(self.rewards.by_name)
            allocator.groups_needed = why_groups_are_needed(config.objective, objects, count)
        elif self.rewards.success is None and type(allocator) is not Uniform:
            raise InputError(
                f"The allocator {name_of(allocator)!r} chooses by success, and any of the rewards "
                f"{', '.join(self.rewards.by_name)} could decide that. Name one in Data.success."
            )
        start = start or Start()
        self.rows_version = start.rows_version
        self._reader, self._demonstrations_reader = readers_of(self.rows_version, data)
        training, sets = split_questions(
            self._reader, self.rewards, objects.data, objects.eval_data, inherited
        )

        mesh, sampling = make_mesh(config.mesh), config.sampling.under(allocator)
        how = (config.run.seed, reuse, text_version, revision, kept)
        self.model = model = sampled = open_model(config.model, mesh, *how)
        if config.mesh.sampling:
            sampled = open_model(config.model, sampling_mesh(config.mesh), *how)
        self.handover = Handover(model.network, sampled.network)
        encode = partial(
            Task.encode, tokenizer=model.tokenizer, data=self._reader.data, rules=rules
        )
        self.training, held_out = encode(training), {name: encode(x) for name, x in sets.items()}
        self.lineage = Lineage.of(self.training.questions, set(inherited))
        if (source := objects.demonstrations) is None:
            source = config.warm_start.source
        self.demonstrations = None
        if source is not None:
            reserved = [question for x in sets.values() for question in x]
            read = partial(self._read_demonstrations, config, source, reserved)
            self.demonstrations = start.demonstrations(config, source, read)
        demonstrated = self.demonstrations.questions if self.demonstrations else ()
        self.lineage = self.lineage._replace(demonstrated=demonstrated, learnt=start.learnt)

        self.origin = start.origin(config, self.lineage.rows, fine_tunes=bool(self.demonstrations))
        self.config = config = self.origin.resolved(
            config, has_adapters=bool(model.network.lora), questions=len(self.training)
        )
        schedule = self.origin.schedule(config.optimizer)
        self.optimizer = optimizer_of(schedule, objects.optimizer)
        self.follows_schedule = follows_schedule(schedule, objects.optimizer)
        engine = None if objects.engine is None else made_engine(objects.engine, sampled, sampling)
        tasks = [self.training, *held_out.values()]
        sampler = partial(
            Sampler,
            sampled,
            sampling,
            data,
            tasks,
            self.rewards,
            reuse,
            engine=engine,
            signals=self.signals,
        )
        self.held_out = HeldOut(
            held_out,
            sampler(temperature=config.run.eval_temperature),
            self.rewards,
            config.run,
            batch_size=config.allocation.batch_size,
            slots=config.sampling.slots,
        )
        self.collector = Collector(
            allocator,
            sampler(),
            self.training,
            model.network,
            run=config.run,
            allocation=config.allocation,
            objective=config.objective,
            advantage=objects.advantage,
            origin=self.origin,
            reuse=reuse,
        )
        self.update = Update(
            model.network,
            self.collector.sampler.distribution,
            config.objective,
            schedule,
            transformation=self.optimizer,
            is_stale=config.run.lag > 0,
            reuse=reuse,
        )
        self._warn_of_settings(allocator)

    def rows_fingerprint(self) -> str:
        tasks = [self.training, *self.held_out.sets.values()]
        return "".join(self._reader.fingerprint(task.questions, task.prompts) for task in tasks)

    def initial_state(
        self,
        progress: Progress,
        folder: RunFolder | None = None,
        load_params: Callable[[], Params] | None = None,
    ) -> RunState:
        """The warm start, from `load_params` if given, keeps its log and state in `folder`."""
        if not self.config.warm_start.is_wanted:
            return self.state_from(self.model.load_params())
        shown = self.demonstrations or answers_of(self.training, self.model)
        starter = WarmStarter(
            self.model, shown, self.config, self._reuse, self.signals, load_params
        )
        is_worth_saving = self.demonstrations or self.model.folder
        return self.state_from(starter.weights(folder if is_worth_saving else None, progress))

    def state_from(self, params: Params) -> RunState:
        learner = self.update.init(params)
        behind = self.handover.copied(learner.params) if self.config.run.lag else None
        return RunState(0, learner, self.collector.initial_state, behind=behind)

    def state_shapes(self) -> RunState:
        """What a checkpoint is restored into."""
        behind = self.handover.shapes if self.config.run.lag else None
        return RunState(0, self.update.learner_shapes, self.collector.initial_state, behind=behind)

    def _read_demonstrations(
        self, config: Config, source: Source, reserved: list[Question]
    ) -> Demonstrations:
        if not config.warm_start.is_wanted:
            raise InputError(
                "there are demonstrations, but WarmStart.steps is 0: raise it, or set "
                "WarmStart.epochs"
            )
        return self._demonstrations_reader(
            source,
            self.model.tokenizer,
            config.data,
            self.training.rules,
            positions=self.model.network.shape.max_positions,
            reserved=reserved,
        )

    def _warn_of_settings(self, allocator: Allocator) -> None:
        given = self.config.bindings()
        for name, cause in idle_settings(self.config, self.objects).items():
            # A stored config spells out the defaults of its day, which nobody chose.
            if not any(name in x and x[name] == given[name] for x in EARLIER_DEFAULTS.values()):
                logger.warning("%s has no effect with %s.", name, cause)
        for name in self.config.data.chat_template_kwargs:
            if name not in (self.model.tokenizer.chat_template or ""):
                logger.warning("The model has no chat template that reads %r.", name)
        if self.config.run.lag and not self.handover.can_overlap:
            logger.warning("On several devices, Run.lag saves time only with Mesh.sampling.")
        if allocator.draws_evenly and len(self.training) < allocator.batch_size:
            logger.warning(
                "There are %d training questions for Allocation.batch_size = %d: batches will "
                "repeat some, as separate groups.",
                *(len(self.training), allocator.batch_size),
            )
