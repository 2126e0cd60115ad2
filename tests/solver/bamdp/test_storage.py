import json
import pickle
from pathlib import Path

import numpy as np
import pytest

from adaroll_jax import Beta, Mixture, Utility, load_policy, solve_policy

STORED = Path(__file__).parent / "format_1"
KINDS = {
    "index": {"batch_size": 16, "budget": 128, "prior": Mixture([1, 2], [Beta(1, 9), Beta(3, 1)])},
    "exact": {"batch_size": 2, "budget": 16, "utility": Utility(lambda s, f: s * np.sqrt(f))},
    "blocks": {"batch_size": 5, "budget": 38, "utility": "U6", "block_size": 2},
    "lowest_first": {"batch_size": 8, "budget": 64, "utility": "U1"},
    "uniform": {"batch_size": 4, "budget": 8},
}


def decisions(policy):
    rng = np.random.RandomState(0)
    outcomes = rng.rand(8, policy.batch_size, 32) < rng.rand(8, policy.batch_size, 1)
    return [policy.replay(batch).tolist() for batch in outcomes]


@pytest.fixture
def file(tmp_path):
    solve_policy(2, 8).save(tmp_path / "policy")
    return tmp_path / "policy"


def rewrite(file, header=(), **arrays):
    with np.load(file) as stored:
        content = dict(stored) | arrays
    content["header"] = json.dumps(json.loads(content["header"].item()) | dict(header))
    with file.open("wb") as out:
        np.savez(out, **content)


@pytest.mark.parametrize("method", KINDS)
def test_a_loaded_policy_is_the_saved_one(method, tmp_path):
    policy = solve_policy(**KINDS[method])
    policy.save(str(tmp_path / "my.policy"))
    assert [path.name for path in tmp_path.iterdir()] == ["my.policy"]
    loaded = load_policy(tmp_path / "my.policy")
    public = [name for name in vars(policy) if not name.startswith("_")]
    assert {x: getattr(loaded, x) for x in public} == {x: getattr(policy, x) for x in public}
    assert loaded.method == method
    assert decisions(loaded) == decisions(policy)


def test_arrays_are_taken_by_name_in_any_order(tmp_path):
    with np.load(STORED / "blocks.policy") as stored:
        assert {"best_0", "best_1"} <= set(stored)
        np.savez(tmp_path / "reversed.npz", **{x: stored[x] for x in reversed(list(stored))})
    expected = json.loads((STORED / "expected.json").read_text())["blocks"]
    assert decisions(load_policy(tmp_path / "reversed.npz")) == expected["sizes"]


@pytest.mark.parametrize("method", KINDS)
def test_stored_policies_of_format_1_decide_as_they_did(method):
    expected = json.loads((STORED / "expected.json").read_text())[method]
    policy = load_policy(STORED / f"{method}.policy")
    assert (policy.method, policy.value) == (method, expected["value"])
    assert decisions(policy) == expected["sizes"]


def test_damage_anywhere_is_refused_or_harmless(file):
    whole, policy, refused = file.read_bytes(), load_policy(file), 0
    places = range(0, len(whole), 17)
    for at in places:
        file.write_bytes(whole[:at])
        with pytest.raises(ValueError, match="is damaged, or is not a saved policy"):
            load_policy(file)
        file.write_bytes(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        try:
            loaded = load_policy(file)
        except ValueError:
            refused += 1
        else:  # a date or another field that the zip does not use
            assert (repr(loaded), decisions(loaded)) == (repr(policy), decisions(policy))
    assert refused > len(places) / 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"header": {"format_version": 2}}, "format version 2.*upgrade"),
        ({"header": {"budget": 9}}, "damaged"),
        ({"header": {"value": "high"}}, "its value is 'high'"),
        ({"header": {"prior": [[1, -1, 1]]}}, "alpha"),
        ({"index": np.zeros((2, 2))}, "index does not fit"),
        ({"best_0": np.zeros((3, 1), np.uint8)}, "table of actions"),
        ({"score": np.array([print], object)}, "allow_pickle"),
    ],
)
def test_a_newer_or_inconsistent_file_is_refused(file, change, cause):
    rewrite(file, **change)
    with pytest.raises(ValueError, match=cause):
        load_policy(file)


def test_a_pickle_is_not_a_policy(file):
    file.write_bytes(pickle.dumps({"format_version": 1}))
    with pytest.raises(ValueError, match="not a saved policy"):
        load_policy(file)


def test_a_failed_save_keeps_the_earlier_file(file, monkeypatch):
    def full_disk(out, **_):
        out.write(b"half")
        raise OSError(28, "No space left on device")

    before = file.read_bytes()
    monkeypatch.setattr(np, "savez_compressed", full_disk)
    with pytest.raises(OSError, match=f"No space left.*{file.name}"):
        solve_policy(2, 16).save(file)
    assert [path.read_bytes() for path in file.parent.iterdir()] == [before]
