"""What it costs to be able to rebuild the environments, and how long a rebuild takes.

    python benchmarks/rebuilding.py cost
    python benchmarks/rebuilding.py time

The runs of `time` are kept, so a second command only times their resumes.
"""

import argparse
import re
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from harness import PONG, print_machine, read_rows, run_script, start_script, wait_for

from frugalrl.storage.folder import last_step

HOPPER = "--env-id Hopper-v4"
# A script, its flags, and the steps to time: whole periods between new seeds.
COSTS = {
    "Pong": ("dqn_atari", f"--env-id {PONG} --preset laptop --log-interval 80", 10_000, 58_000),
    "Hopper": ("ppo_continuous", HOPPER, 50_000, 450_000),
    "CartPole": ("ppo", "--total-timesteps 1e6", 50_000, 750_000),
}
# To reach 1M steps soon, Pong is played at random with a tiny network that never learns.
RANDOM_PONG = (
    f"--env-id {PONG} --learning-starts 1e9 --end-e 1 --conv-channels 1 --conv-kernels 4 "
    "--conv-strides 16 --hidden-sizes 8 --buffer-size 1e4"
)
TIMES = {"Pong": ("dqn_atari", RANDOM_PONG), "Hopper": ("ppo_continuous", HOPPER)}
TURN_SECONDS = 0.25
CHOICES = ("rebuild-envs", "no-rebuild-envs")


def compile_first(name: str, folder: Path) -> None:
    """Or the first run would compile and the second not, and their memory would lie differently."""
    script, flags, first, _ = COSTS[name]
    with start_script(script, folder, f"{flags} --eval-interval 0") as process:
        wait_for(lambda: last_step(folder) >= first, process)
        process.kill()


def cost(name: str, folder: Path, order: tuple[str, ...]) -> None:
    """Two runs take short turns, so that a slow spell of the machine hits both."""
    script, flags, first, last = COSTS[name]
    processes, seconds, steps = {}, {}, {}
    with ExitStack() as stack:
        for choice in order:
            process = start_script(script, folder / choice, f"{flags} --eval-interval 0 --{choice}")
            stack.enter_context(process)
            stack.callback(process.kill)
            wait_for(lambda choice=choice: last_step(folder / choice) >= first, process)
            process.send_signal(signal.SIGSTOP)
            processes[choice], seconds[choice] = process, 0.0
            steps[choice] = -last_step(folder / choice)
        while last_step(folder / "rebuild-envs") < last:
            for choice, process in processes.items():
                started = time.perf_counter()
                process.send_signal(signal.SIGCONT)
                time.sleep(TURN_SECONDS)
                process.send_signal(signal.SIGSTOP)
                seconds[choice] += time.perf_counter() - started
    kept, bare = ((steps[x] + last_step(folder / x)) / seconds[x] for x in CHOICES)
    print(f"| {name} | {kept:,.0f} | {bare:,.0f} | {1 - kept / bare:.1%} |", flush=True)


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
    parser.add_argument("what", choices=["cost", "time"])
    parser.add_argument("--tasks", choices=COSTS, nargs="+", default=list(COSTS))
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args()
    print_machine()
    if options.what == "cost":
        print("| Task | Steps a second | With --no-rebuild-envs | Cost |")
        for task in options.tasks:
            with tempfile.TemporaryDirectory() as temporary:
                compile_first(task, Path(temporary, "first"))
                cost(task, Path(temporary, "in order"), CHOICES)
                cost(task, Path(temporary, "reversed"), CHOICES[::-1])
    else:
        print("| Task | Step | Length of a game | Actions played again | Seconds |")
        for task in filter(TIMES.get, options.tasks):
            for total in (100_000, 1_000_000):
                rebuild_time(task, total, options.out)
