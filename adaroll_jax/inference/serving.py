"""The chat API over a stored model. Each call is rendered afresh, and sampled as it asks."""

import collections
import functools
import itertools
import queue
import zlib
from collections.abc import Callable

from adaroll_jax.agents.call import ApiCall
from adaroll_jax.agents.prompter import Prompter
from adaroll_jax.base.randomness import Stream
from adaroll_jax.data.settings import RowSettings
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.sampling.chat_job import ChatJob, too_long
from adaroll_jax.sampling.completions import decoded
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.engine import Engine, Job
from adaroll_jax.sampling.paged.engine import PagedEngine
from adaroll_jax.sampling.paged.programs import Programs
from adaroll_jax.sampling.paged.sizes import MOST_SLOTS, Sizes
from adaroll_jax.sampling.prompts import PromptShape
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.sampling.stop_strings import StopStrings

SLOTS_ON_A_CPU = 16
ENGINES_KEPT = 4  # an engine is compiled for one distribution
POLL_SECONDS = 0.1


class Serving:
    """A server hands its calls to `receive`, and `run` answers them, the oldest first."""

    def __init__(self, model: BaseModel, settings: Sampling, data: RowSettings, seed: int) -> None:
        network, self._settings, self._seed = model.network, settings, seed
        after = max(settings.max_episode_tokens, settings.max_new_tokens)
        self.context = min(data.max_prompt_tokens + after, network.shape.max_positions)
        prompt = PromptShape(min(data.max_prompt_tokens, self.context // 2))
        sizes = Sizes(network, prompt, self.context - prompt.longest)
        usual = SLOTS_ON_A_CPU if network.on_cpu else MOST_SLOTS * sizes.replicas
        self._sizes = sizes.with_slots(settings.slots, settings.slots or usual)
        self._sizes.check()
        self._prompter, self._params = Prompter(model.tokenizer, data), model.load_params()
        self._stop_ids = StopStrings(settings.stop, model.tokenizer).stop_ids
        self._calls, self._numbers = queue.SimpleQueue[ApiCall](), itertools.count()
        self._waiting = collections.deque[tuple[Job, ChatJob]]()
        self._engine_for = functools.lru_cache(ENGINES_KEPT)(self._new_engine)
        self.receive = self._calls.put

    def run(self, is_over: Callable[[], bool] = lambda: False) -> None:
        engine, loaded = Engine(), None
        running: dict[tuple[int, ...], tuple[Job, ChatJob]] = {}
        while not is_over():
            self._listen(waits=not (running or self._waiting))
            if self._waiting and not running and self._waiting[0][0].distribution != loaded:
                engine.unload()
                engine = self._engine_for(loaded := self._waiting[0][0].distribution)
                engine.load(self._params)
            jobs = []
            while self._waiting and len(running) < engine.capacity:
                job, asked = self._waiting[0]
                if job.distribution != loaded or job.seed in running:
                    break
                self._waiting.popleft()
                if not asked.call.outcome.cancelled():
                    running[job.seed] = job, asked
                    jobs.append(job)
            if jobs:
                engine.submit(jobs)
            for asked, sample in decoded(engine, running) if running else ():
                asked.answer(sample)

    def _listen(self, waits: bool) -> None:
        while True:
            try:
                call = self._calls.get(waits, POLL_SECONDS)
            except queue.Empty:
                return
            with call.refusing_on_failure():
                self._waiting.append(self._job_for(call))
            waits = False

    def _job_for(self, call: ApiCall) -> tuple[Job, ChatJob]:
        request, settings, prompter = call.request, self._settings, self._prompter
        prompt = prompter.encode(chat := prompter.chat(request, settings.stop), self.context)
        if len(prompt) >= self.context:
            raise too_long(self.context)
        distribution = TokenDistribution(
            prompter.tokenizer.vocab_size,
            settings.temperature if request.temperature is None else request.temperature,
            request.top_p or settings.top_p,
            settings.top_k if request.top_k is None else max(request.top_k, 0),
            settings.min_p if request.min_p is None else request.min_p,
        )
        own = (0, next(self._numbers) % 2**32, 0)
        if request.seed is not None:
            own = (1, request.seed % 2**32, zlib.crc32(repr(prompt).encode()))
        asked = ChatJob(call, chat, prompt, prompter, settings.stop)
        job = asked.job(
            min(request.most_tokens or settings.max_new_tokens, self.context - len(prompt)),
            seed=(self._seed, Stream.EVALUATION, 0, *own),
            distribution=distribution,
            stop_ids=self._stop_ids,
        )
        return job, asked

    def _new_engine(self, distribution: TokenDistribution) -> Engine:
        programs = Programs(self._sizes.network, distribution, self._stop_ids, self._settings)
        return PagedEngine(programs, self._sizes)
