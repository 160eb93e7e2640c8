"""What compression and priorities cost a Pong run, and its memory with a full replay (Linux).

python benchmarks/replay_in_training.py speed
python benchmarks/replay_in_training.py memory
"""

import argparse
import resource
import statistics
import sys
import tempfile
from pathlib import Path

from harness import PONG, dqn_speed, print_machine, read_rows, start_dqn

ON, OFF = "--prioritized-replay", "--no-compress-replay"
RECIPES = {"laptop": "--preset laptop --total-timesteps 14e3", "defaults": "--total-timesteps 7e3"}


def speed(pairs: int) -> None:
    for recipe, flags in RECIPES.items():
        ratios = []
        for pair in range(pairs):
            order = (ON, OFF) if pair % 2 else (OFF, ON)  # so that a drift favours neither
            common = f"--env-id {PONG} --learning-starts 2000 {flags}"
            speeds = {side: dqn_speed(f"{common} {side}") for side in order}
            ratios.append(speeds[ON] / speeds[OFF])
            print(f"{recipe}: on {speeds[ON]:.0f}, off {speeds[OFF]:.0f} steps/s", flush=True)
        print(f"{recipe}: on against off, median of the pairs: {statistics.median(ratios):.1%}")


def memory() -> None:
    """The defaults, with a warm-up that fills the replay; then learning, and an evaluation."""
    flags = f"--env-id {PONG} --learning-starts 1e6 --total-timesteps 1.01e6 --eval-interval 2e6"
    with tempfile.TemporaryDirectory() as folder:
        if start_dqn(Path(folder), flags).wait():
            sys.exit("the run failed")
        last = read_rows(Path(folder), "replay/bytes")[-1]
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"replay: {last['replay/size']:,} transitions in {last['replay/bytes'] / 1e6:.0f} MB")
    print(f"peak resident memory of the process: {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--pairs", type=int, default=5)
    options = parser.parse_args()
    print_machine()
    if options.what == "speed":
        speed(options.pairs)
    else:
        memory()
