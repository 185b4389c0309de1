"""Peak memory and time of preprocessing a made-up set of SWE-smith's size: 59,000 rows and 5 GB, in 11 shards."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SHARDS = 11
PATCH = "diff --git a/a.py b/a.py\n--- a/a.py\n+++ b/a.py\n@@ -1 +1 @@\n-right\n+wrong\n"


def generate(folder, rows):
    """Lists of tests take nearly all of the space, as in the real set, and the longest has 22,010 names."""
    import pyarrow
    import pyarrow.parquet

    chance = random.Random(0)
    names = pyarrow.array(
        f"tests/unit/test_module_{n % 97}.py::TestSomething::test_case[{n:022x}]" for n in range(22_010)
    )
    size = 0
    for shard in range(SHARDS):
        numbers = range(shard, rows, SHARDS)
        lengths = [22_010 if number % 200 < 3 else chance.randrange(1600) for number in numbers]
        batches = [
            pyarrow.record_batch(
                {
                    "instance_id": [f"a__b.01234567.bug_{number}"],
                    "repo": ["swesmith/a__b.01234567"],
                    "image_name": ["someone/image"],
                    "patch": [PATCH],
                    "problem_statement": [chance.randbytes(600).hex()],
                    "FAIL_TO_PASS": [["tests/test_a.py::test_a"]],
                    "PASS_TO_PASS": pyarrow.ListArray.from_arrays([0, length], names),
                }
            )
            for number, length in zip(numbers, lengths, strict=True)
        ]
        table = pyarrow.Table.from_batches(batches).combine_chunks()
        pyarrow.parquet.write_table(table, Path(folder, f"train-{shard:05}.parquet"), row_group_size=1000)
        size += table.nbytes
    print(f"{rows} rows, {size / 1e9:.2f} GB unpacked", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=59_000)
    parser.add_argument("--generate", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.generate:
        return generate(args.generate, args.rows)
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child starts with the peak memory of its parent.
        subprocess.run([sys.executable, __file__, "--rows", str(args.rows), "--generate", folder], check=True)
        started = time.monotonic()
        module = "uni_agent.tasks.swe_smith.preprocess"
        process = subprocess.Popen([sys.executable, "-m", module, "--dataset", folder, "--local-save-dir", folder])
        _, status, usage = os.wait4(process.pid, 0)
        seconds, cpu = time.monotonic() - started, usage.ru_utime + usage.ru_stime
    print(
        f"peak memory {usage.ru_maxrss / 1000:.0f} MB (target: 1000), {seconds:.0f} s, of which {cpu:.0f} s on the CPU"
    )
    return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(main())
