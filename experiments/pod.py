"""Installs, starts, watches and stops a run on every host of a Cloud TPU pod. See docs/devices.md.

python -m experiments.pod NAME --zone ZONE install
python -m experiments.pod NAME --zone ZONE train llama3.2-3b-math --workdir gs://BUCKET/RUN
"""

import argparse
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
COPIED = ["adaroll_jax", "solver", "experiments", "pyproject.toml", "README.md", "LICENSE"]
# Scripts for each host's shell. A running job holds the lock on job.lock.
ENTER = "cd ~/adaroll || exit; PATH=$PWD/.venv/bin:$PATH"
CLAIM = "exec 9>job.lock; flock -n 9 || { echo 'A job is running: stop it first.' >&2; exit 1; }"
INSTALL = f"""set -e; mkdir -p ~/adaroll; cd ~/adaroll; {CLAIM}
rm -rf {" ".join(COPIED)}; tar -xzf ~/adaroll.tar.gz
python3 -m pip install --quiet --user uv
test -d .venv || python3 -m uv venv --python 3.12 .venv
python3 -m uv pip install --quiet --python .venv --editable '.[tpu,tensorboard]'"""
STOP = f"{ENTER}; flock -n job.lock true || {{ kill $(cat job.pid); flock job.lock true; }}"


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m experiments.pod", description="Drives a pod.")
    parser.add_argument("name", help="the TPU's")
    parser.add_argument("--zone", required=True)
    parser.add_argument("--project", help="default: gcloud's own")
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and run none")
    action = parser.add_subparsers(dest="action", required=True).add_parser
    action("install", help="copy this checkout to ~/adaroll on each host, and install it")
    train = action("train", help="start or resume a run, which outlives the connection")
    train.add_argument("config", help="a preset, or a .gin file on this machine")
    train.add_argument("--workdir", required=True, metavar="gs://BUCKET/RUN")
    train.add_argument("--gin_param", action="append", default=[])
    start = action("start", help="start any other command likewise")
    start.add_argument("program")
    start.add_argument("words", nargs=argparse.REMAINDER)
    action("log", help="print the end of each host's output")
    action("stop", help="send SIGTERM, and wait until the run has saved")
    return parser.parse_args(argv)


def detached(words: list[str], first: str = ":") -> str:
    start = f"nohup {shlex.join(words)} >>job.log 2>&1 </dev/null & echo $! >job.pid"
    return f"{ENTER}; {CLAIM}; {first}; {start}"


def training(arguments: argparse.Namespace) -> str:
    """The config is read here, so that a mistake costs no pod time, and travels whole."""
    from adaroll_jax.config.gin_loader import load_config

    if not arguments.workdir.startswith(("gs://", "/")):
        raise ValueError("--workdir must be gs://BUCKET/RUN, or a full path that all hosts share")
    settings = load_config(arguments.config, arguments.gin_param).to_gin()
    words = ["adaroll", "train", "job.gin", "--workdir", arguments.workdir]
    return detached(words, first=f"printf %s {shlex.quote(settings)} >job.gin")


def commands(arguments: argparse.Namespace, scratch: Path) -> Iterator[list[str]]:
    gcloud = ["gcloud", "compute", "tpus", "tpu-vm"]
    where = ["--worker=all", f"--zone={arguments.zone}"]
    where += [f"--project={arguments.project}"] if arguments.project else []
    if arguments.action == "install":
        with tarfile.open(archive := scratch / "adaroll.tar.gz", "w:gz") as packed:
            for name in COPIED:
                packed.add(ROOT / name, name, filter=lambda x: None if "pycache" in x.name else x)
        yield [*gcloud, "scp", str(archive), f"{arguments.name}:", *where]
    script = {
        "install": lambda: INSTALL,
        "train": lambda: training(arguments),
        "start": lambda: detached([arguments.program, *arguments.words]),
        "log": lambda: f"{ENTER}; tail -n 20 job.log",
        "stop": lambda: STOP,
    }[arguments.action]()
    yield [*gcloud, "ssh", arguments.name, *where, f"--command={script}"]


def main(argv: list[str] | None = None) -> int:
    arguments = parse(argv)
    try:
        if not arguments.dry_run and not shutil.which("gcloud"):
            raise ValueError("gcloud is not on the PATH: install the Google Cloud CLI")
        with tempfile.TemporaryDirectory() as scratch:
            for command in commands(arguments, Path(scratch)):
                if arguments.dry_run:
                    print(shlex.join(command))
                elif status := subprocess.run(command).returncode:
                    return status
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
