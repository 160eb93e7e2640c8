"""How long a resume takes to rebuild envpool's environments.

    python benchmarks/rebuilding.py

The runs are kept, so a second command only times their resumes.
"""

import argparse
import re
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from harness import PONG, print_machine, read_rows, run_script, start_script

# To reach 1M steps soon, Pong is played at random with a tiny network that never learns.
RANDOM_PONG = (
    f"--env-id {PONG} --learning-starts 1e9 --end-e 1 --conv-channels 1 --conv-kernels 4 "
    "--conv-strides 16 --hidden-sizes 8 --buffer-size 1e4"
)
TIMES = {"Pong": ("dqn_atari", RANDOM_PONG), "Hopper": ("ppo_continuous", "--env-id Hopper-v4")}


def rebuild_time(name: str, steps: int, out: Path) -> None:
    script, flags = TIMES[name]
    run_dir = out / f"rebuild-{name}-{steps}"
    run_script(script, run_dir, f"{flags} --eval-interval 0 --total-timesteps {steps}")
    games = [row["charts/episodic_length"] for row in read_rows(run_dir, "charts/episodic_length")]
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(run_dir, Path(scratch, "run"))
        more = f"--total-timesteps {steps + 100}"
        output = start_script(script, copy, more, stdout=subprocess.PIPE).communicate()[0].decode()
    ((actions, seconds),) = re.findall(r"from ([\d,]+) actions in ([\d.]+) s", output)
    length = statistics.fmean(games[-64:])
    print(f"| {name} | {steps:,} | {length:,.0f} | {actions} | {seconds} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", choices=TIMES, nargs="+", default=list(TIMES))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    print_machine()
    print("| Task | Step | Length of a game | Actions played again | Seconds |")
    for task in options.tasks:
        for total in (100_000, 1_000_000):
            rebuild_time(task, total, options.out)
