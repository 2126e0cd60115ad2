import math
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from adaroll_jax import Data, InputError, grade
from adaroll_jax.tasks.reward import closing, make_verifier, settled, timeouts

HANGS = r"\boxed{5^{5^{5^{5^5}}}}"


def test_an_answer_that_hangs_scores_0_is_counted_and_holds_up_no_other():
    verifier = make_verifier(Data(grading_seconds=1.5, grading_workers=1))
    hung, after = verifier(HANGS, "1"), verifier(r"\boxed{\sqrt{4}}", "2")
    assert verifier(r"\boxed{2}", "2") == 1
    assert not hung.done()
    assert (settled(hung), settled(after), timeouts(verifier)) == (0, 1, 1)

    # A worker that is killed while idle is replaced, at no cost to the next answer.
    worker = verifier.workers._take()
    verifier.workers._idle.put(worker)
    os.kill(worker._process.pid, signal.SIGKILL)
    worker._process.wait()
    assert (settled(verifier(r"\boxed{\sqrt{9}}", "3")), timeouts(verifier)) == (1, 1)


def test_closing_gives_up_what_is_running_and_what_is_queued():
    verifier = make_verifier(Data(grading_seconds=3600, grading_workers=1))
    with closing(verifier):
        assert settled(verifier(r"\boxed{\sqrt{4}}", "2")) == 1
        running, queued = verifier(HANGS, "1"), verifier(HANGS, "1")
        while not running.running():
            time.sleep(0.01)
    assert (running.result(timeout=60), queued.cancelled()) == (0, True)


def test_grading_from_threads():
    responses = [r"\boxed{2}", r"\boxed{\sqrt{4}}", r"\boxed{\sqrt{5}}"] * 4
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(grade, responses, "2" * 12)) == [1, 1, 0] * 4


def test_a_response_is_never_executed(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for response in (code, rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}+1}}"):
        assert grade(response, "x + 1") == 0
    assert not list(tmp_path.iterdir())


def by_response(response, answer):
    return {"right": True, "wrong": 0.0, "unknown": None, "partial": 0.5}[response]


def swapped(answer, response):
    return 0


@pytest.mark.parametrize("name", [f"{__name__}:swapped", "math:sqrt", "math:pi"])
def test_a_reward_that_takes_other_arguments_is_refused_at_once(name):
    with pytest.raises(InputError, match=r"function of \(response, answer\)"):
        make_verifier(Data(reward=name))


def test_a_users_reward_is_held_to_zero_one_or_none():
    verify = make_verifier(Data(reward=f"{__name__}:by_response"))
    assert (verify("right", ""), verify("wrong", "")) == (1, 0)
    assert math.isnan(verify("unknown", ""))
    with pytest.raises(InputError, match=r"must return 0, 1 or None, not 0\.5"):
        verify("partial", "")
    with pytest.raises(InputError, match="raised KeyError"):
        verify("other", "")
    with pytest.raises(InputError, match="no attribute 'absent'"):
        make_verifier(Data(reward=f"{__name__}:absent"))
