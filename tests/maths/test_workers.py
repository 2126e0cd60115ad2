import signal
import time
from concurrent.futures import ThreadPoolExecutor

from adaroll_jax import Data, grade
from adaroll_jax.maths.verdict import Formulas
from adaroll_jax.rewards.maths import MathsGrader
from tests.quick_runs import compared

HANGS = r"5^{5^{5^{5^5}}}"


def test_an_answer_that_hangs_scores_0_and_holds_up_neither_another_nor_the_closing():
    grader = MathsGrader(Data(grading_seconds=1.5, grading_workers=1))
    hung, after = (
        compared(grader, rf"\boxed{{{HANGS}}}", "1"),
        compared(grader, r"\boxed{\sqrt{4}}", "2"),
    )
    plain = compared(grader, r"\boxed{2}", "2")
    assert (plain.needs_algebra, plain.wait()[:2], hung.needs_algebra) == (False, (1, False), True)
    assert (hung.wait()[:2], after.wait()[:2]) == ((0, True), (1, False))

    # A worker that is killed while idle is replaced, at no cost to the next answer.
    grader.workers._started[-1].process.kill()
    grader.workers._started[-1].process.wait()
    assert compared(grader, r"\boxed{\sqrt{9}}", "3").wait()[:2] == (1, False)
    assert len(grader.workers._started) == 1  # the two that ended are forgotten

    workers = grader.workers
    workers._deadline = 3600
    running, queued = (workers.submit(Formulas(HANGS, "1")) for _ in range(2))
    while not running.running():
        time.sleep(0.01)
    workers.close()
    assert (running.result(timeout=60), queued.cancelled()) == (None, True)
    assert workers._started[-1].process.wait() == -signal.SIGKILL  # and not its own alarm


def test_grading_from_threads():
    responses = [r"\boxed{2}", r"\boxed{\sqrt{4}}", r"\boxed{\sqrt{5}}"] * 4
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(grade, responses, "2" * 12)) == [1, 1, 0] * 4


def test_a_response_is_never_executed(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for response in (code, rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}}+1}}"):
        assert grade(response, "x + 1") == 0
    assert not list(tmp_path.iterdir())
