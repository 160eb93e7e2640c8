"""What the bonus costs on Montezuma's Revenge, and what the start of a long run scores.

python benchmarks/a3c_montezuma.py speed
python benchmarks/a3c_montezuma.py restarts     # a repeated command resumes the run
"""

import argparse
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

from harness import print_machine, read_rows, script_speed, start_script

FLAGS = "--sticky-actions 0.25 --max-episode-steps 4500"  # the original's protocol
BONUSES = {"off": "--bonus-beta 0", "histogram": "", "cts": "--density-model cts"}


def speed(rounds: int) -> None:
    speeds: dict[str, list[int]] = {name: [] for name in BONUSES}
    for _ in range(rounds):  # in turns, so that a slow spell of the machine hits all
        for name, flags in BONUSES.items():
            flags = f"{FLAGS} {flags} --total-timesteps 24000"
            speeds[name].append(round(script_speed("a3c_pseudocount", flags)))
    for name, measured in speeds.items():
        share = statistics.median(measured) / statistics.median(speeds["off"])
        print(f"{name}: {measured} steps a second, {share:.0%} of off")


def train_with_restarts(run_dir: Path, steps: int, seconds: float) -> None:
    """The start of the 30M-step run, with a SIGTERM and a new process every `seconds`."""

    def is_done() -> bool:
        return any(row["global_step"] >= steps for row in read_rows(run_dir, "charts/SPS"))

    while not is_done():
        with start_script("a3c_pseudocount", run_dir, f"{FLAGS} --eval-interval 0") as process:
            deadline = time.monotonic() + seconds
            while process.poll() is None and time.monotonic() < deadline and not is_done():
                time.sleep(5)
            process.terminate()
        if process.returncode != 143:
            sys.exit(f"the run ended with status {process.returncode}")


def report(run_dir: Path) -> None:
    restarts = [row["global_step"] for row in read_rows(run_dir, "charts/restarts")]
    rows = read_rows(run_dir, "charts/bonus")
    print(f"{rows[-1]['global_step']:,} steps, with restarts at {restarts}")
    games = read_rows(run_dir, "charts/episodic_return")
    scoring = [(g["global_step"], g["charts/episodic_return"]) for g in games]
    scoring = [game for game in scoring if game[1]]
    print(f"{len(scoring)} of {len(games)} games scored: {dict(Counter(s for _, s in scoring))}")
    print(f"the first of each score: { {score: step for step, score in reversed(scoring)} }")
    print("steps in each room:", {k: v for k, v in rows[-1].items() if k.startswith("rooms/")})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "restarts"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3_000_000)
    parser.add_argument("--restart-seconds", type=float, default=600)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    print_machine()
    if options.what == "speed":
        speed(options.rounds)
    else:
        train_with_restarts(options.out / "a3c-Montezuma-1", options.steps, options.restart_seconds)
        report(options.out / "a3c-Montezuma-1")
