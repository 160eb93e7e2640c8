"""How soon DQN reaches a score, as the mean of its last 20 training games.

python benchmarks/dqn_learning.py pong-laptop --seeds 1 2 3
python benchmarks/dqn_learning.py pong-laptop --stop-every 120
python benchmarks/dqn_learning.py pong-defaults
python benchmarks/dqn_learning.py breakout-laptop
"""

import argparse
import math
import statistics
import sys
import time
from pathlib import Path

from harness import PONG, print_machine, read_rows, start_dqn

GAMES = 20
CASES = {  # flags, the score to stop at, the step to stop at
    "pong-laptop": (f"--env-id {PONG} --preset laptop", 18, 500_000),
    "pong-defaults": (f"--env-id {PONG}", 18, 1_000_000),
    "breakout-laptop": ("--env-id BreakoutNoFrameskip-v4 --preset laptop", math.inf, 300_000),
}


def curve(run_dir: Path) -> list[tuple[int, float]]:
    """The step and the mean of the last 20 games, at the end of each game."""
    rows = read_rows(run_dir, "charts/episodic_return")
    scores = [row["charts/episodic_return"] for row in rows]
    return [
        (rows[end - 1]["global_step"], statistics.fmean(scores[end - GAMES : end]))
        for end in range(GAMES, len(rows) + 1)
    ]


def measure(case: str, seed: int, run_dir: Path, stop_every: float) -> float:
    """Seconds from the command to the goal, start-up and evaluations included."""
    flags, goal, last_step = CASES[case]
    started, is_done = time.monotonic(), False
    while not is_done:
        stop_at = time.monotonic() + stop_every
        with start_dqn(run_dir, f"{flags} --seed {seed}") as process:
            try:
                while not is_done and time.monotonic() < stop_at:
                    time.sleep(2)
                    is_done = process.poll() is not None or any(
                        mean >= goal or step > last_step for step, mean in curve(run_dir)
                    )
                seconds = time.monotonic() - started
            finally:
                process.terminate()
    points = [(step, mean) for step, mean in curve(run_dir) if step <= last_step]
    if process.returncode not in (0, 143) or not points:
        sys.exit(f"the run in {run_dir} failed")
    step, mean = next((point for point in points if point[1] >= goal), points[-1])
    replay = read_rows(run_dir, "replay/bytes")[-1]
    print(
        f"{case} seed {seed}: {mean:.2f} at step {step:,} after {seconds:.0f} s "
        f"and {len(read_rows(run_dir, 'charts/restarts'))} restarts; "
        f"{replay['replay/bytes'] / replay['replay/size']:.0f} replay bytes a transition",
        flush=True,
    )
    return seconds if mean >= goal else math.inf


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--stop-every", type=float, default=math.inf, help="seconds to a SIGTERM")
    options = parser.parse_args()
    print_machine()
    runs = {seed: options.out / f"{options.case}-{seed}" for seed in options.seeds}
    if used := [str(run_dir) for run_dir in runs.values() if run_dir.exists()]:
        parser.error(f"choose another --out, or remove {', '.join(used)}")
    times = [
        measure(options.case, seed, run_dir, options.stop_every) for seed, run_dir in runs.items()
    ]
    if math.isfinite(CASES[options.case][1]):
        print(f"median time to the goal: {statistics.median(times):.0f} s")
