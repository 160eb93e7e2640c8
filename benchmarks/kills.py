"""Whether a run that is stopped and killed again and again ends as one that never was.

    python benchmarks/kills.py [--scripts dqn_atari sac] [--kills 9]

Each run gets one SIGTERM, then SIGKILLs in turn at any moment, in a save, and in a resume. The
networks are small, and each run is long enough for its environments to get new seeds.
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import print_machine, read_rows, read_summary, run_script, start_script, wait_for

from frugalrl.storage.folder import last_step

NETWORK = "--conv-channels 4 --conv-kernels 8 --conv-strides 8 --hidden-sizes 16"
REPLAY = "--learning-starts 200 --buffer-size 3000 --batch-size 16"
OFF_POLICY = f"{REPLAY} --hidden-sizes 16 --updates-per-step 0.1 --n-step 3"
SCRIPTS = {
    "dqn_atari": f"{NETWORK} {REPLAY} --prioritized-replay",
    "ppo": f"{NETWORK} --recurrent --memory-size 8 --num-minibatches 2 --update-epochs 1",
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
    games = read_rows(run_dir, name := "charts/episodic_return")
    return read_summary(run_dir)["state_digest"], [(row["global_step"], row[name]) for row in games]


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


def measure(script: str, kills: int, folder: Path) -> Iterator[Counter[str]]:
    for index, (name, task, steps) in enumerate(tasks(script)):
        flags = f"{SCRIPTS[script]} {task} {SHARED} --total-timesteps {steps}"
        if "processes" not in name:  # they must change nothing either
            run_script(script, straight := folder / f"straight-{index}", flags)
        killer = Killer(script, folder / f"killed-{index}", flags, random.Random(script + name))
        killer.start("stop", steps // 10)
        for number in range(kills):
            killer.start(MOMENTS[number % 3], int(steps * (0.15 + 0.75 * number / kills)))
        killer.start(None)
        (digest, games), expected = outcome(killer.run_dir), outcome(straight)
        counts = killer.counts
        cells = [counts[what] for what in ("stops", "kills", "saves", "resumes", "warnings")]
        verdicts = digest == expected[0], games == expected[1]
        print("|", " | ".join(map(str, [script, name, *cells, len(games), *verdicts])), flush=True)
        yield counts + Counter(runs=1, alike=all(verdicts))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", choices=SCRIPTS, nargs="+", default=list(SCRIPTS))
    parser.add_argument("--kills", type=int, default=9, help="of each run")
    options = parser.parse_args()
    print_machine()
    print(
        "| Script | Task | SIGTERMs | SIGKILLs | In a save | In a resume | Warnings | Games "
        "| Same state | Same games"
    )
    total: Counter[str] = Counter()
    for chosen in options.scripts:
        with tempfile.TemporaryDirectory() as scratch:
            total += sum(measure(chosen, options.kills, Path(scratch)), Counter())
    print(dict(total))
    sys.exit(total["alike"] != total["runs"])
