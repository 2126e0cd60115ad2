"""gs:// folders, through the real gcsfs and TensorStore clients."""

import threading
import time

import fsspec.config
import pytest

from adaroll_jax import InputError, train
from adaroll_jax.base.paths import any_path
from adaroll_jax.config.gin_loader import load_config
from adaroll_jax.runs import locks
from tests.cli.commands import adaroll
from tests.quick_runs import quick_config, untimed
from tests.runs.bucket import Bucket


@pytest.fixture(scope="module")
def bucket():
    with Bucket() as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.environment().items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "gcs", {"token": "anon"})
        patch.setattr(locks, "RENEW_SECONDS", 0.3)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_run_in_a_bucket_resumes_and_is_read_as_a_local_one_is(
    bucket, llama_folder, tmp_path, scripted
):
    run, extras = "gs://bucket/a run", ["Run.tensorboard = True", "Run.profile_step = 1"]
    local = train(quick_config(llama_folder, "Run.steps = 6"), tmp_path / "local")
    train(quick_config(llama_folder, *extras), run)
    del bucket.objects["a run/checkpoints/4/commit_success.txt"]  # as if killed in that save
    bucket.objects["a run/.lease"] = b"a dead run's", 1
    assert untimed(train(load_config(f"{run}/config.gin", ["Run.steps = 6"]), run)) == untimed(
        local
    )

    names = [name.split("/")[1:] for name in bucket.objects]
    expected = {path.name for path in (tmp_path / "local").glob("[a-z]*")}
    assert {name[0] for name in names} == expected | {"tensorboard", "profile"}
    assert {name[1] for name in names if name[0] == "checkpoints"} == {"4", "6"}

    for source, out in ((run, "one"), (tmp_path / "local", "other")):
        assert adaroll("export", source, "--out", tmp_path / out)[0] == 0
    weights = [(tmp_path / out / "model.safetensors").read_bytes() for out in ("one", "other")]
    assert weights[0] == weights[1]
    assert adaroll("report", run, "--out", tmp_path / "page.html")[0] == 0
    with pytest.raises(InputError, match=r"Run\.seed = 0"):
        train(quick_config(llama_folder, "Run.seed = 1"), run)


def test_a_lease_keeps_a_second_run_out_until_it_is_released(bucket, monkeypatch):
    monkeypatch.setattr(locks, "STALE_RENEWALS", 100)  # a busy machine may renew late
    folder = any_path("gs://bucket/leased")
    with locks.occupy(folder) as confirm:
        with pytest.raises(InputError, match="another run is using"), locks.occupy(folder):
            pass
        confirm()
    assert "leased/.lease" not in bucket.objects


def test_of_two_runs_that_start_together_the_first_to_write_wins(bucket):
    bucket.overtakers["POST", "tied/.lease"] = b"a rival's"
    folder = any_path("gs://bucket/tied")
    with pytest.raises(InputError, match="another run is using"), locks.occupy(folder):
        pass
    assert bucket.objects["tied/.lease"][0] == b"a rival's"


def test_a_lease_lost_during_its_renewal_stays_lost(bucket):
    with locks.occupy(any_path("gs://bucket/lost")) as confirm:
        bucket.overtakers["POST", "lost/.lease"] = b"a rival's"
        deadline = time.monotonic() + 60
        while bucket.overtakers:
            assert time.monotonic() < deadline, "the lease is not renewed"
            time.sleep(0.02)
        with pytest.raises(InputError, match="another run is using"):
            confirm()
    assert bucket.objects["lost/.lease"][0] == b"a rival's"


def test_a_lease_lost_during_its_release_is_left_to_the_rival(bucket):
    with locks.occupy(any_path("gs://bucket/late")):
        bucket.overtakers["DELETE", "late/.lease"] = b"a rival's"
    assert bucket.objects["late/.lease"][0] == b"a rival's"


@pytest.mark.parametrize(
    ("workdir", "cause"),
    [
        ("gs://bucket", "give a folder in the bucket"),
        ("gs://absent/run", "gs://absent/run"),
        ("s3://bucket/run", "a local path or gs://"),
    ],
)
def test_a_folder_that_cannot_be_used_is_named(bucket, llama_folder, workdir, cause):
    with pytest.raises(InputError, match=cause):
        train(quick_config(llama_folder), workdir)
