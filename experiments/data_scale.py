"""How reading and tokenising grow with the rows: a table of docs/measurements.md.

    python experiments/data_scale.py train.jsonl

The file is GSM8K's, and is repeated with numbered questions. Each size is a fresh process, and its
memory is the peak above that after the imports.
"""

import argparse
import csv
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

SIZES, REPEATS = (10_000, 100_000), 3


def peak_megabytes() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024)


def load(file: Path) -> None:
    import datasets  # noqa: F401 (imported before the clock starts)

    from adaroll_jax import Data
    from adaroll_jax.data.splits import split_questions
    from adaroll_jax.data.task import Task
    from adaroll_jax.model.tokenizer import Tokenizer

    data = Data(source=str(file), max_prompt_tokens=4096)
    memory, start = peak_megabytes(), time.perf_counter()
    Task.encode(split_questions(data)[0], Tokenizer.of_bytes(), data)
    print(json.dumps([time.perf_counter() - start, peak_megabytes() - memory]))


def write(source: Path, size: int, file: Path) -> None:
    lines = zip(range(size), itertools.cycle(source.read_bytes().splitlines()))
    rows = ((n, json.loads(line)) for n, line in lines)
    numbered = ({"question": f"{n}. {row['question']}", "answer": row["answer"]} for n, row in rows)
    with file.open("w", encoding="utf-8", newline="") as out:
        if file.suffix == ".csv":
            writer = csv.DictWriter(out, ["question", "answer"])
            writer.writeheader()
            writer.writerows(numbered)
        else:
            out.writelines(json.dumps(row) + "\n" for row in numbered)
    if file.suffix == ".parquet":  # in a child, since a child inherits its parent's peak memory
        convert = "import sys, pyarrow.json as j, pyarrow.parquet as p; f = sys.argv[1]"
        subprocess.check_call(
            [sys.executable, "-c", f"{convert}; p.write_table(j.read_json(f), f)", file]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description="Times loading at two sizes.")
    parser.add_argument("file", type=Path)
    parser.add_argument("--load", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.load:
        load(arguments.file)
        return

    print("| Format | 10,000 rows | 100,000 rows | Ratio of time | Ratio of memory |")
    print("| --- " * 5 + "|")
    for suffix in (".jsonl", ".csv", ".parquet"):
        with tempfile.TemporaryDirectory() as folder:
            files = [Path(folder, f"{size}{suffix}") for size in SIZES]
            for size, file in zip(SIZES, files, strict=True):
                write(arguments.file, size, file)
            runs = [
                json.loads(subprocess.check_output([sys.executable, __file__, file, "--load"]))
                for file in files * REPEATS
            ]
        small, large = (
            [statistics.median(x) for x in zip(*runs[i::2], strict=True)] for i in (0, 1)
        )
        cells = [f"{seconds:.1f} s, {memory:.0f} MB" for seconds, memory in (small, large)]
        cells += [f"{b / a:.1f}" for a, b in zip(small, large, strict=True)]
        print(f"| `{suffix}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
