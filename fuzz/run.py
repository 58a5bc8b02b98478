"""Runs the fuzz targets, as many at once as there are cores. `make fuzz` calls this.

Each starts from its seeds, from fuzz/samples/TARGET (inputs that once found a bug) and from what
its earlier runs left in BUILD/corpus/TARGET.
"""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seeds import SEEDS, WORDS

SAMPLES = Path(__file__).parent / "samples"


def fuzz(target, build, seconds):
    corpus, log = build / "corpus" / target, build / f"{target}.log"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(SEEDS[target]()):
        (corpus / f"seed-{number}").write_bytes(seed)
    command = [
        build / "fuzzer",
        f"-max_total_time={seconds}",
        "-timeout=60",
        "-rss_limit_mb=4096",
        "-malloc_limit_mb=512",
        f"-dict={build}/words.dict",
        f"-artifact_prefix={build}/{target}-",
        corpus,
        *SAMPLES.glob(target),
    ]
    settings = {"TONSOR_FUZZ_TARGET": target, "HF_HUB_OFFLINE": "1"}
    with log.open("wb") as output:
        done = subprocess.run(command, env=os.environ | settings, stderr=output, check=False)
    text = log.read_text(errors="replace")
    if done.returncode == 0:
        runs, edges = re.findall(r"#(\d+)\s+DONE\s+cov: (\d+)", text)[-1]
        print(f"{target:16}{int(runs):12,} runs{int(edges):8,} edges", flush=True)
    else:
        report = re.split(r"(?m)^#\d+\t.*\n", text)[-1]  # what follows the last line of progress
        print(f"{target} failed; from {log}:\n{report[:6000]}", flush=True)
        print(f"To see it again: TONSOR_FUZZ_TARGET={target} {build}/fuzzer FILE", flush=True)
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("seconds", type=int, help="for each target")
    parser.add_argument("targets", nargs="*", help=f"default: {' '.join(SEEDS)}")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    args = parser.parse_args()
    words = ("".join(f"\\x{byte:02x}" for byte in word) for word in WORDS)
    (args.build / "words.dict").write_text("".join(f'"{word}"\n' for word in words))
    with ThreadPoolExecutor(args.jobs) as pool:
        runs = [pool.submit(fuzz, each, args.build, args.seconds) for each in args.targets or SEEDS]
    sys.exit(not all(run.result() for run in runs))


if __name__ == "__main__":
    main()
