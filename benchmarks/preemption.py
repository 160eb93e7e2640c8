"""How long a stop, a resume and a save take with 1M transitions stored (Linux).

python benchmarks/preemption.py
"""

import itertools
import os
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from harness import PONG, print_machine, read_rows, start_dqn, wait_for

import dqn_atari
import frugalrl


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
    print_machine()
    with tempfile.TemporaryDirectory(dir=".") as scratch:  # /tmp may be in RAM
        times(Path(scratch))
