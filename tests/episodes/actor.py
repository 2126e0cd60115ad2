"""An engine whose replies are written by a function, for tests of what answers them."""

import numpy as np

from adaroll_jax import Completion, Engine


class Actor(Engine):
    """`script(turn, number)` gives the text of each reply, which takes `delay(number)` steps."""

    def __init__(self, script, tokenizer, sizes, delay=lambda number: 1):
        self.script, self.tokenizer, self.delay = script, tokenizer, delay
        self.capacity, self.jobs = sizes.slots, []

    def load(self, params):
        self.running, self.held, self.slot_steps = [], set(), 0

    def submit(self, jobs):
        self.jobs += jobs
        self.running += [(self.delay(job.seed[4]), job) for job in jobs]
        self.held |= {job.cache_key for job in jobs} - {None}
        assert max(len(self.running), len(self.held)) <= self.capacity

    def step(self):
        assert self.running
        self.slot_steps += self.capacity
        ended = [self.reply(job) for left, job in self.running if left == 1]
        self.running = [(left - 1, job) for left, job in self.running if left > 1]
        return ended

    def release(self, cache_key):
        self.held.remove(cache_key)

    def reply(self, job):
        *_, number, turn = job.seed
        tokens = self.tokenizer.encode_replies([self.script(turn, number)])[0][: job.max_tokens]
        return Completion(job, tokens, np.zeros(len(tokens)))
