"""What it costs a run to be stopped or killed (Linux).

python benchmarks/preemption.py times  # of a stop, a resume and a save, with 1M transitions stored
python benchmarks/preemption.py kills  # whether a run that is killed ends as one that never was

In the second each run gets one SIGTERM, then SIGKILLs in turn at any moment, in a save, and in a
resume. The networks are small, and each run is long enough for its environments to get new seeds.
"""

import itertools
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from harness import (
    PONG,
    RETURN,
    make_parser,
    print_machine,
    read_rows,
    read_summary,
    run_script,
    start_script,
    wait_for,
)

import dqn_atari
import frugalrl
from frugalrl.run_dir import last_step

# How long a stop and a resume take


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
    flags = f"--env-id {PONG} --log-interval 40 --eval-interval 0"
    for seconds in (5, 5, 135):  # the last has a save on the default timer
        evict(run_dir)
        rows, started = len(read_rows(run_dir, "losses/td_loss")), time.monotonic()
        with start_script("dqn_atari", run_dir, flags) as process:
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


# Whether a resume is exact

NETWORK = "--conv-channels 4 --conv-kernels 8 --conv-strides 8 --hidden-sizes 16"
REPLAY = "--learning-starts 200 --buffer-size 3000 --batch-size 16"
OFF_POLICY = f"{REPLAY} --hidden-sizes 16 --updates-per-step 0.1 --n-step 3"
RECURRENT = "--recurrent --memory-size 8 --num-steps 32 --num-minibatches 2 --update-epochs 1"
SCRIPTS = {
    "dqn_atari": f"{NETWORK} {REPLAY} --train-frequency 8 --prioritized-replay",
    "ppo": f"{NETWORK} {RECURRENT}",
    "a3c_pseudocount": f"{NETWORK} --num-workers 1",
    "ppo_continuous": "--hidden-sizes 16 --batch-size 256 --update-epochs 2",
    "ddpg": f"{OFF_POLICY} --noise ou",
    "td3": f"{OFF_POLICY} --prioritized-replay",
    "sac": OFF_POLICY,
    "sbeed": OFF_POLICY,
}
DISCRETE = ("dqn_atari", "ppo", "a3c_pseudocount")
SHARED = "--eval-episodes 0 --log-interval 100"
MOMENTS = ("any", "save", "resume")


def tasks(script: str) -> Iterator[tuple[str, str, int]]:
    """A name, flags and steps."""
    own = "--num-envs 2" + " --bonus-beta 0" * (script == "a3c_pseudocount")
    if script in DISCRETE:
        yield "sticky Breakout", "--env-id ALE/Breakout-v5 --num-envs 2 --frame-size 42 42", 8_000
    else:
        yield "Hopper", "--env-id Hopper-v4 --num-envs 2", 24_000
        own += " --env-kwargs is_continuous=true"
    career = "--env-id synthetic_envs:Career --env-wrappers gymnasium.wrappers:NormalizeObservation"
    yield "a curriculum", f"{own} {career}", 8_000
    yield "a curriculum in processes", f"{own} {career} --env-processes 2", 8_000
    if script in ("ppo", "sac"):
        yield "--rebuild-envs", f"{own} --env-id synthetic_envs:Drift --rebuild-envs", 8_000


def outcome(run_dir: Path) -> tuple[str, list[Any]]:
    episodes = [(row["global_step"], row[RETURN]) for row in read_rows(run_dir, RETURN)]
    return read_summary(run_dir)["state_digest"], episodes


class Killer:
    def __init__(self, script: str, run_dir: Path, flags: str, rng: random.Random) -> None:
        self.script, self.run_dir, self.flags, self.rng = script, run_dir, flags, rng
        self.counts: Counter[str] = Counter()
        self.seconds_to_resume = 0.0

    def start(self, moment: str | None, step: int = 0) -> None:
        """Run it until that kind of moment after this step, or with None to its end."""
        log, started = self.run_dir.with_suffix(".log"), time.monotonic()
        flags = f"{self.flags} --checkpoint-seconds 0.3"
        with (
            log.open("w") as output,
            start_script(self.script, self.run_dir, flags, stdout=output, stderr=output) as process,
        ):
            if moment == "resume":  # its first half is imports
                time.sleep(self.rng.uniform(0.5, 1) * self.seconds_to_resume)
            elif moment:
                wait_for(lambda: "Environment:" in log.read_text(), process)
                self.seconds_to_resume = time.monotonic() - started
                wait_for(lambda: last_step(self.run_dir) >= step, process)
                while moment == "save" and not self.is_saving() and process.poll() is None:
                    time.sleep(0.001)
                time.sleep(self.rng.uniform(0, 0.005 if moment == "save" else 0.05))
            if moment:
                process.send_signal(signal.SIGTERM if moment == "stop" else signal.SIGKILL)
        if process.returncode not in (0, 143, -signal.SIGKILL):
            sys.exit(f"{self.script}.py {flags} failed:\n{log.read_text()}")
        if process.returncode == -signal.SIGKILL:
            is_resuming = "Environment:" not in log.read_text()
            self.counts.update(kills=1, resumes=is_resuming)
            self.counts.update(saves=self.is_saving() and not is_resuming)
        self.counts.update(stops=process.returncode == 143)
        self.counts.update(warnings=log.read_text().count("warning:"))

    def is_saving(self) -> bool:
        return any(self.run_dir.glob("checkpoints/.partial-*"))


def kill_runs(script: str, kills: int, folder: Path) -> Iterator[Counter[str]]:
    for index, (name, task, steps) in enumerate(tasks(script)):
        flags = f"{SCRIPTS[script]} {task} {SHARED} --total-timesteps {steps}"
        if "processes" not in name:  # they must change nothing either
            run_script(script, straight := folder / f"straight-{index}", flags)
        killer = Killer(script, folder / f"killed-{index}", flags, random.Random(script + name))
        killer.start("stop", steps // 10)
        for number in range(kills):
            killer.start(MOMENTS[number % 3], int(steps * (0.15 + 0.75 * number / kills)))
        killer.start(None)
        (digest, episodes), expected = outcome(killer.run_dir), outcome(straight)
        counts = killer.counts
        cells = [counts[what] for what in ("stops", "kills", "saves", "resumes", "warnings")]
        verdicts = digest == expected[0], episodes == expected[1]
        row = script, name, *cells, len(episodes), *verdicts
        print("|", " | ".join(map(str, row)), flush=True)
        yield counts + Counter(runs=1, alike=all(verdicts))


def all_end_alike(scripts: list[str], kills: int) -> bool:
    print(
        "| Script | Task | SIGTERMs | SIGKILLs | In a save | In a resume | Warnings | Episodes "
        "| Same state | Same episodes"
    )
    total: Counter[str] = Counter()
    for script in scripts:
        with tempfile.TemporaryDirectory() as scratch:
            total += sum(kill_runs(script, kills, Path(scratch)), Counter())
    print(dict(total))
    return total["alike"] == total["runs"]


if __name__ == "__main__":
    parser = make_parser(__doc__)
    parser.add_argument("what", choices=["times", "kills"])
    parser.add_argument(
        "--scripts", choices=SCRIPTS, nargs="+", default=list(SCRIPTS), help="to kill"
    )
    parser.add_argument("--kills", type=int, default=9, help="of each run")
    options = parser.parse_args()
    print_machine()
    if options.what == "times":
        with tempfile.TemporaryDirectory(dir=".") as scratch:  # /tmp may be in RAM
            times(Path(scratch))
    elif not all_end_alike(options.scripts, options.kills):
        sys.exit("a killed run ended otherwise than one that was never stopped")
