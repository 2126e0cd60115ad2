import dataclasses
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from adaroll_jax import Objective
from adaroll_jax.base.randomness import Stream
from adaroll_jax.grpo.gradient import Gradient
from adaroll_jax.model.tokenizer import Tokenizer
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.stop_strings import StopStrings
from tests.models import WORDS, encode_prompts, load_reference, make_programs, sample

PROMPTS = [[0, 7, 8, 9, 10, 11], [5], [0, 2, 1, 12]]  # stop tokens inside one, and no prefix in one
PLAIN = TokenDistribution(len(WORDS))


@pytest.fixture
def bigram(monkeypatch):
    """Replaces the model's logits with `table[previous token]`."""

    def use(table):
        def next_logits(network, weights, tokens, cache, *_):
            return jnp.asarray(table)[tokens], cache, None

        monkeypatch.setattr("adaroll_jax.sampling.paged.decoding.next_logits", next_logits)

    return use


def test_the_mask_ends_with_the_first_stop_token(llama, bigram):
    model, params = llama
    table = np.full((24, 24), -100.0)
    for script in ([9, 5, 3, 7, 2], [10, 6, 2, 2], [11, 8, 0, 12, 13]):
        table[script[:-1], script[1:]] = 0
    bigram(table)
    programs = make_programs(model, PLAIN, (2, 3), max_new_tokens=4)
    rollouts = sample(programs, params, [[2, 9], [2, 10], [2, 11]], 1)
    assert rollouts.mask.tolist() == [[1, 1, 0, 0], [1, 1, 0, 0], [1, 1, 1, 1]]
    assert rollouts.tokens.tolist() == [[5, 3, 0, 0], [6, 2, 0, 0], [8, 0, 12, 13]]


def test_samples_differ_across_rollouts_refills_steps_and_seeds_and_repeat_by_seed(llama, bigram):
    model, params = llama
    bigram(np.zeros((24, 24)))
    programs = make_programs(model, PLAIN, (23,), max_new_tokens=12)

    def tokens(*address):
        return sample(programs, params, [[5], [5]], 5, seed=address).tokens

    addresses = itertools.product([0, 1], [Stream.TRAINING, Stream.EVALUATION], [0, 1])
    rows = np.concatenate([tokens(*address) for address in addresses])
    assert len(np.unique(rows, axis=0)) == len(rows) == 80
    assert (rows[:, 1:] == rows[:, :-1]).mean() < 0.1  # and across positions
    np.testing.assert_array_equal(rows[:10], tokens(0, Stream.TRAINING, 0))


@pytest.mark.parametrize(("slots", "decode_steps", "pads"), [(1, 1, 0), (16, 8, 3)])
def test_a_rollout_does_not_depend_on_its_slot_or_on_padding(
    llama, plain, slots, decode_steps, pads
):
    # A host is a set of slots, so hosts cannot repeat one another's samples either.
    model, params = llama
    expected = sample(plain, params, PROMPTS, 4)
    programs = make_programs(model, PLAIN, slots=slots, decode_steps=decode_steps)
    rollouts = sample(programs, params, PROMPTS, 4, pads=pads)
    np.testing.assert_array_equal(rollouts.tokens, expected.tokens)
    np.testing.assert_allclose(rollouts.logprobs, expected.logprobs, atol=1e-5)
    if slots == 1:
        assert rollouts.slot_steps == rollouts.length.sum()


def test_log_probabilities_equal_those_of_whole_unpadded_sequences(llama, llama_folder, plain):
    rollouts = sample(plain, llama[1], PROMPTS, 5, pads=3)
    assert len(set(rollouts.length)) > 2
    check_against_whole_sequences(rollouts.sequences, llama_folder)


def check_against_whole_sequences(sequences, folder, within=1e-5):
    reference = load_reference(folder)
    for sequence in sequences:
        logits = reference(torch.tensor([sequence.all_tokens()])).logits
        logprobs = logits[0, len(sequence.prompt) - 1 : -1, : len(WORDS)].log_softmax(-1).detach()
        expected = logprobs[range(len(logprobs)), sequence.tokens.tolist()]
        np.testing.assert_allclose(sequence.logprobs, expected, atol=within)


def test_the_ratio_is_one_before_any_update(llama, plain):
    model, params = llama
    distribution = TokenDistribution(len(WORDS), temperature=0.5, top_p=0.8)
    gradient = Gradient(model.network, distribution, Objective(), micro_batch=4)

    def gap(programs):
        rollouts = sample(programs, params, PROMPTS, np.array([2, 5, 3]))
        return gradient(params, None, rollouts.minibatch(np.arange(1.0, 11)))[0]["logprob_gap"]

    assert gap(make_programs(model, distribution)) < 2e-6
    assert gap(plain) > 1e-2


def test_a_stop_string_ends_a_rollout_at_its_token_and_frees_its_slot(llama):
    model, params = llama
    programs = make_programs(model, PLAIN, max_new_tokens=30, slots=3, decode_steps=7)
    whole = sample(programs, params, PROMPTS, 12)
    texts = [model.tokenizer.decode_reply(whole.completion(i)) for i in range(36)]
    strings = [next(text[5:8] for text in texts if len(text) > 20), "ser", "77"]
    stops = StopStrings(strings, model.tokenizer)
    cut = sample(programs, params, PROMPTS, 12, stop_length=stops.length)

    for i in range(36):
        ids = whole.completion(i)
        prefixes = (model.tokenizer.decode_reply(ids[:n]) for n in range(len(ids) + 1))
        end = next((n for n, text in enumerate(prefixes) if any(x in text for x in strings)), None)
        assert cut.completion(i) == ids[:end]
        assert end is None or stops.text(ids[:end]).endswith(tuple(strings))
    assert 3 < (cut.length < whole.length).sum() < 36
    assert cut.slot_steps < whole.slot_steps


def test_a_stop_string_that_never_shows_in_the_text_is_a_stop_token(llama):
    tokenizer = dataclasses.replace(llama[0].tokenizer, special_tokens={"pad_token": "<unk>"})
    stops = StopStrings(["<unk>", "<s>", "hi"], tokenizer)
    assert (stops.stop_ids, stops.length([7, 0, 7], 0)) == ((*tokenizer.stop_ids, 3), 2)


def test_a_stop_string_is_found_across_the_bytes_of_a_character_and_across_checks():
    tokenizer = Tokenizer.of_bytes()
    (ids,) = encode_prompts(tokenizer, ["a long start é→x and more"], chat=False)
    stops, end = StopStrings(["é→"], tokenizer), len("a long start é→".encode())
    assert {stops.length(ids, checked) for checked in range(end)} == {end}
    assert stops.length(ids[: end - 1], 3) is None


def test_uneven_lengths_keep_the_slots_busy(llama, bigram):
    model, params = llama
    bigram(np.zeros((24, 24)))
    limits = np.random.default_rng(0).lognormal(np.log(60), 0.7, (8, 8)).astype(int).clip(1, 250)

    def occupancy(halvings):
        sizes = {"slots": 16, "max_new_tokens": 250, "decode_steps": 16, "halvings": halvings}
        programs = make_programs(model, PLAIN, (23,), **sizes)
        rollouts = sample(programs, params, [[5]] * 8, 8, limits=limits)
        return limits.sum() / rollouts.slot_steps

    assert occupancy(0) < 0.85 < occupancy(3) <= 1
