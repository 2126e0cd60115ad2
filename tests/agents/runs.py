"""A run whose engine writes what a test says, and a client that costs nothing to make."""

import json
import urllib.error
import urllib.request

import numpy as np

from adaroll_jax import Completion, Engine, load_config, train

ROWS = [{"question": f"Say {n}", "answer": str(n)} for n in range(10)]
SETTINGS = {
    "WarmStart.steps": 0,
    "Run.steps": 1,
    "Run.eval_every": 0,
    "Allocation.strategy": "uniform",
    "Allocation.batch_size": 1,
    "Allocation.group_size": 2,
    "Sampling.max_new_tokens": 128,
    "Sampling.max_episode_tokens": 512,
    "Data.max_prompt_tokens": 1024,
}
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Writer(Engine):
    """`script(prompt, job)` gives a reply's text, which is sampled a character at a time."""

    def __init__(self, script, completions, model, settings):
        self.script, self.completions = script, completions
        self.tokenizer, self.capacity = model.tokenizer, settings.slots

    def load(self, params):
        self.running = []

    def submit(self, jobs):
        self.running += jobs
        assert len(self.running) <= self.capacity

    def step(self):
        ended, self.running = list(map(self.reply, self.running)), []
        self.completions += ended
        return ended

    def reply(self, job):
        text = self.script(self.tokenizer.backend.decode(job.tokens, False), job)
        tokens = [token for x in text for token in self.tokenizer.encode_piece(x)]
        tokens = [*tokens, job.stop_ids[0]][: job.max_tokens]
        return Completion(job, tokens, -np.random.default_rng(job.seed).random(len(tokens)))


def config_of(model, changes=None):
    return load_config("tiny").replace(SETTINGS | {"Model.source": str(model)} | (changes or {}))


def run(model, folder, agent, script=lambda *_: "ab", changes=None, **objects):
    """The result, the engine's completions, and each step's rollouts."""
    completions, rollouts = [], []
    result = train(
        config_of(model, changes),
        folder,
        agent=agent,
        engine=lambda *given: Writer(script, completions, *given),
        callbacks=[lambda step: rollouts.append(step.rollouts)],
        **{"data": ROWS} | objects,
    )
    return result, completions, rollouts


def post(base_url, api_key, body, path="/chat/completions"):
    """The status and the JSON."""
    data = body if isinstance(body, bytes | None) else json.dumps(body).encode()
    request = urllib.request.Request(base_url + path, data, {"Authorization": f"Bearer {api_key}"})
    try:
        with _OPENER.open(request, timeout=120) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        with error:
            return error.code, json.load(error)


def user(text):
    return {"role": "user", "content": text}


def ask(base_url, api_key, *messages, **options):
    """The reply's message."""
    status, body = post(base_url, api_key, {"messages": messages, **options})
    assert status == 200, body
    return body["choices"][0]["message"]
