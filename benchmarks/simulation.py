"""Runs seeded fault schedules through the simulation of tests/simulation, and checks each against G1 to G8.

python -m benchmarks.simulation [--schedules N] [--first N]
python -m benchmarks.simulation --seed N

The second form prints one schedule and its whole history. Exits 1 if any schedule fails.
"""

import argparse
import sys
import time
from collections import Counter

from tests.simulation.run import SimulationFailure, simulate
from tests.simulation.schedule import draw


def replay(seed: int) -> int:
    print(schedule := draw(seed))
    simulate(schedule, echo=print)
    print(f"Seed {seed} is clean.")
    return 0


def sweep(seeds: range) -> int:
    struck, crashes, failures, started = Counter(), Counter(), 0, time.process_time()
    for done, seed in enumerate(seeds, start=1):
        try:
            faults = simulate(draw(seed)).of("fault")
            struck.update(fault.action for fault in faults)
            crashes.update(fault.target for fault in faults if fault.action == "crash")
        except SimulationFailure as failure:
            failures += 1
            print(failure, flush=True)
        if done % 500 == 0 or done == len(seeds):
            print(f"{done} schedules, {failures} failed, {time.process_time() - started:.0f} s of CPU", flush=True)
    for title, counts in (("faults in the clean ones", struck), ("crashes, by point", crashes)):
        print(f"{counts.total()} {title}: {', '.join(f'{name} {count}' for name, count in counts.most_common())}")
    return int(failures > 0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seed", type=int, help="replay this seed alone")
    options = parser.parse_args()
    if options.seed is not None:
        return replay(options.seed)
    return sweep(range(options.first, options.first + options.schedules))


if __name__ == "__main__":
    sys.exit(main())
