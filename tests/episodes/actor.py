"""An engine whose replies are written by a function, for tests of what answers them."""

import numpy as np

from adaroll_jax.sampling.engine import Finished


class Actor:
    """`script(turn, number)` gives the text of each reply, which takes `delay(number)` calls."""

    def __init__(self, script, tokenizer, settings, delay):
        self.script, self.tokenizer, self.delay = script, tokenizer, delay
        self.capacity, self.width = settings.slots, settings.max_new_tokens

    def open(self, request, timed):
        self.turn, self.running, self.slot_steps = {}, {}, 0
        self.holds_replies = request.episode_tokens
        return self

    def __len__(self):
        return len(self.running)

    def start(self, rollouts):
        for rollout in rollouts:
            self.turn[rollout] = 0
            self.running[rollout] = self.delay(rollout[1]), self.width
        assert len(self.turn) <= self.capacity

    def advance(self):
        assert self.running
        self.slot_steps += self.capacity
        ended = [self.reply(*x, limit) for x, (left, limit) in self.running.items() if left == 1]
        self.running = {x: (n - 1, limit) for x, (n, limit) in self.running.items() if n > 1}
        if not self.holds_replies:
            self.release(ended)
        return ended

    def extend(self, extensions):
        for reply, _, limit, _ in extensions:
            self.turn[reply[:2]] += 1
            self.running[reply[:2]] = self.delay(reply.number), min(limit, self.width)

    def release(self, replies):
        for reply in replies:
            del self.turn[reply[:2]]

    def reply(self, group, number, limit):
        (whole,) = self.tokenizer.encode_replies([self.script(self.turn[group, number], number)])
        tokens = np.pad(ids := whole[:limit], (0, self.width - len(ids)))
        return Finished(group, number, tokens, np.zeros(self.width), len(ids), ids == whole)
