import json

from adaroll_jax import Utility
from tests.cli.commands import adaroll
from tests.quick_runs import quick_settings
from tests.solver.bamdp.brute_force import UTILITIES

EQUAL_GROUPS = Utility(lambda successes, failures: -((successes + failures) ** 2))


def test_every_utility_trains(llama_folder, tmp_path, scripted, unsaved):
    sizes = {}
    for number, utility in enumerate([*UTILITIES, f"{__name__}:EQUAL_GROUPS"]):
        changes = f"Allocation.utility = {utility!r}", "Run.eval_every = 0"
        options = [f"--gin_param={x}" for x in quick_settings(llama_folder, *changes)]
        folder = tmp_path / str(number)
        assert adaroll("train", "tiny", "--workdir", folder, *options)[0] == 0
        rows = list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))
        assert [sum(row["group_sizes"]) for row in rows] == [32] * 4
        assert any(batch.rows.advantage.any() for batch in scripted[-4:])
        sizes[utility] = str([row["group_sizes"] for row in rows])
    unrelated = ["mixed", "solved", "sum_advantage", "min_advantage"]
    assert len({sizes[utility] for utility in unrelated}) == 4
    assert sizes[f"{__name__}:EQUAL_GROUPS"] == str([[8] * 4] * 4)
