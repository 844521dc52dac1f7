"""Runs many seeds: `python -m tests.sim --seeds 20000`. One with its logs: `--first SEED --seeds 1`."""

import argparse
import logging
import multiprocessing
import sys
import traceback

from rich.progress import track

from tests.sim import chaos


def attempt(seed):
    try:
        chaos.run(seed)
    except Exception:
        return f"seed {seed} failed:\n{traceback.format_exc(limit=-4)}"
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sim", description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=300)
    parser.add_argument("--jobs", type=int, help="processes; one a core by default")
    options = parser.parse_args()
    logging.basicConfig(level=logging.INFO if options.seeds == 1 else logging.CRITICAL)
    seeds = range(options.first, options.first + options.seeds)
    failures = 0
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for failure in track(pool.imap(attempt, seeds, 10), "Simulating", len(seeds), transient=True):
            if failure:
                failures += 1
                print(failure, flush=True)
    print(f"{len(seeds)} seeds, {failures} failed")
    sys.exit(bool(failures))


main()
