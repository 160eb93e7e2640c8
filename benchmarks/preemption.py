"""What stops cost, and whether they harm a run (Linux).

python benchmarks/preemption.py kills
python benchmarks/preemption.py times
"""

import argparse
import itertools
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from harness import PONG, print_machine, read_rows, read_summary, start_dqn, wait_for

import dqn_atari
import frugalrl

QUIZ = (
    "--env-id synthetic_envs:Quiz-v0 --conv-channels 4 --conv-kernels 4 --conv-strides 4 "
    "--hidden-sizes 32 --buffer-size 2000 --learning-starts 500 --prioritized-replay "
    "--eval-interval 2000 --total-timesteps 60000"
)


def kills(folder: Path, count: int) -> None:
    """SIGKILL at random moments. The end must be that of one run."""
    killed, straight, moments = folder / "killed", folder / "straight", random.Random(0)
    flags, in_saves, resumes, warnings = f"{QUIZ} --checkpoint-seconds 0.05", 0, 0, 0
    for number in range(count + 1):
        saves = set(killed.glob("checkpoints/0*"))
        with start_dqn(killed, flags, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            assert process.stdout
            output = process.stdout.readline()  # the first line comes once the run is restored
            if number < count:
                wait_for(lambda old=saves: set(killed.glob("checkpoints/0*")) - old, process)
                time.sleep(moments.uniform(0, 1))
                process.kill()
            output += process.stdout.read()
        if process.returncode != (-9 if number < count else 0):
            sys.exit(f"start {number} ended with {process.returncode}: {output.decode()}")
        in_saves += any(killed.glob("checkpoints/.partial-*"))
        resumes += b"Resuming from step" in output
        warnings += output.count(b"damaged")
    start_dqn(straight, QUIZ).wait()
    digests = {read_summary(run)["state_digest"] for run in (killed, straight)}
    names = "global_step", "charts/episodic_return"
    games = [
        [[row[n] for n in names] for row in read_rows(r, names[1])] for r in (killed, straight)
    ]
    print(f"{count} kills, {in_saves} in a save: {resumes} resumes, {warnings} damaged checkpoints")
    print(f"as never stopped: state {len(digests) == 1}, logged games {games[0] == games[1]}")


def store_a_million(run_dir: Path) -> None:
    """A checkpoint of the defaults at 1M steps. To save time, 16,000 real steps repeat in it."""
    args = dqn_atari.Args(env_id=PONG, run_dir=str(run_dir), eval_interval=0)
    with dqn_atari.make_envs(args, num_envs=args.num_envs, seed=args.seed) as envs:
        actions = np.random.default_rng(0).integers(envs.num_actions, size=(2000, args.num_envs))
        recorded = [envs.step(row) for row in actions]
    with suppress(SystemExit), frugalrl.open_run(args, dqn_atari.ALGORITHM) as run:
        state = run.state(dqn_atari.init_state)
        replay = run.store("replay", dqn_atari.make_replay(args, run.spec))
        run.actors(dqn_atari.init_actor, dqn_atari.collect)  # the checkpoint needs its actor
        while run.keep_going(state):
            for steps in itertools.islice(
                itertools.cycle(recorded), args.buffer_size // args.num_envs
            ):
                replay.add_steps(steps)
            run.count_steps(len(replay))
            signal.raise_signal(signal.SIGTERM)  # a `break` would mark the run as finished


def evict(folder: Path) -> None:
    """Out of the page cache, as on a new machine."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def times(run_dir: Path) -> None:
    store_a_million(run_dir)
    for seconds in (5, 5, 135):  # the last has a save on the default timer
        evict(run_dir)
        rows, started = len(read_rows(run_dir, "losses/td_loss")), time.monotonic()
        with start_dqn(run_dir, f"--env-id {PONG} --log-interval 40 --eval-interval 0") as process:
            wait_for(lambda n=rows: len(read_rows(run_dir, "losses/td_loss")) > n, process)
            restart = time.monotonic() - started
            time.sleep(seconds)
            process.terminate()
            signalled = time.monotonic()
        stop = time.monotonic() - signalled
        new = read_rows(run_dir, "losses/td_loss")[rows:]
        print(
            f"{new[-1]['replay/size']:,} stored: command to first losses {restart:.1f} s, "
            f"SIGTERM to exit {stop:.1f} s (status {process.returncode})",
            flush=True,
        )
    spans = np.diff([row["wall_time"] for row in new])
    saving = spans @ [row["time/saving"] for row in new[1:]]
    print(f"saves took {saving:.2f} s of {spans.sum():.0f} s: {saving / spans.sum():.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["kills", "times"])
    parser.add_argument("--kills", type=int, default=50)
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory(dir=".") as scratch:  # /tmp may be in RAM
        kills(Path(scratch), options.kills) if options.what == "kills" else times(Path(scratch))
