"""Seconds from the command to a score, against Stable-Baselines3, SBX, RLtools, rejax and rl_games.

python -m venv .venv-peers
.venv-peers/bin/pip install sb3-contrib sbx-rl "gymnasium[mujoco,box2d]" ale-py \\
    opencv-python-headless "rltools[mkl]" rejax gymnax==0.0.9 six rl_games "torch<2.16" envpool
python benchmarks/time_to_score.py --peers-python .venv-peers/bin/python

The first two have RL Zoo's settings, and the others their makers'. RLtools needs a C++ compiler,
and rl_games needs `torch.jit.script`, which PyTorch 2.16 lacks. If you install with uv, give it
--compile-bytecode, so that the peers' imports are not slowed.

The score is the mean of the last 20 training episodes. Every run starts with no compiled code, or
with --warm after 40 s of the same command. On the first seed all of a task's peers race, and the
one that wins or gets furthest runs the others. Finished runs are kept under --out, so a
repeated command goes on, unless the code has changed.

With --commit, the rival is this project at that commit, and Pong's goal is 18:

python benchmarks/time_to_score.py --commit 19cf89a --tasks Pong --seeds 1 2 3 4 5
"""

import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, geometric_mean, median
from typing import NamedTuple

from harness import (
    PONG,
    RETURN,
    ROOT,
    copy_commit,
    folder_of_this_code,
    hash_of,
    make_parser,
    new_rows,
    print_machine,
)

EPISODES = 20
OUR_LIMIT = 1800  # seconds
COMPILING_SECONDS = 40


class Task(NamedTuple):
    env_id: str
    goal: float
    command: str
    peers: tuple[str, ...]  # each a library and an algorithm, the likeliest winner first
    further_goal: float | None = None  # that our runs go on to, with no peer beside them


SB3, RLTOOLS, RL_GAMES = "stable_baselines3", "rltools SAC", "rl_games PPO"
PPO, SAC, DQN = (f"{script}.py --preset laptop" for script in ("ppo", "sac", "dqn_atari"))
MUJOCO = "ppo_continuous.py"
LIBRARIES = [SB3, "sbx", "rltools", "rejax", "rl_games"]
TASKS = {
    "CartPole": Task("CartPole-v1", 475, PPO, ("rejax PPO", f"{SB3} PPO", "sbx PPO")),
    "Pendulum": Task("Pendulum-v1", -200, SAC, (RLTOOLS, "rejax SAC", "sbx SAC", f"{SB3} PPO")),
    "LunarLander": Task("LunarLander-v3", 200, PPO, ("sbx PPO", "sbx DQN")),
    "HalfCheetah": Task("HalfCheetah-v4", 4000, MUJOCO, (RL_GAMES, RLTOOLS, "sbx SAC")),
    "Hopper": Task("Hopper-v4", 2000, MUJOCO, (RL_GAMES, RLTOOLS, f"{SB3} PPO")),
    "Pong": Task(PONG, 0, DQN, (RL_GAMES, f"{SB3} PPO"), further_goal=18),
}


class Result(NamedTuple):
    seconds: float  # to the goal, or else until the run was cut off or ended
    has_reached: bool
    steps: int
    score: float | None  # at that time, if an episode had ended


def watch(command: list[str], folder: Path, goals: list[float], limit: float) -> list[Result]:
    """Runs the command until the returns that it writes have reached each goal in turn."""
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
    env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    env["TMPDIR"] = str(folder)  # where RLtools and PyTorch compile
    metrics, returns, results = folder / "run/metrics.jsonl", list[float](), list[Result]()
    read_to, steps, is_over = 0, 0, False
    shutil.rmtree(metrics.parent, ignore_errors=True)  # of a run that filled the caches
    metrics.parent.mkdir()
    with (folder / "log").open("w+") as log:
        started = time.monotonic()
        with subprocess.Popen(command, env=env, stdout=log, stderr=log) as process:
            while len(results) < len(goals) and not is_over:
                time.sleep(0.1)
                seconds = time.monotonic() - started
                is_over = process.poll() is not None or seconds > limit
                rows, read_to = new_rows(metrics, read_to)
                for row in (row for row in rows if RETURN in row):
                    returns.append(row[RETURN])
                    steps, score = row["global_step"], score_of(returns)
                    for goal in goals[len(results) :]:
                        if len(returns) >= EPISODES and score >= goal:
                            results.append(Result(seconds, True, steps, score))
            has_failed = process.poll()
            process.kill()
        if has_failed:
            log.seek(0)
            sys.exit(f"{log.read()}\nfailed: {' '.join(command)}")
    missed = Result(seconds, False, steps, score_of(returns) if returns else None)
    return results + [missed] * (len(goals) - len(results))


def score_of(returns: list[float]) -> float:
    return fmean(returns[-EPISODES:])


class Runs:
    """Each is run once, and then remembered in a file."""

    def __init__(self, out: Path, peers_python: str, are_warm: bool) -> None:
        self._peers_python, self._are_warm = peers_python, are_warm
        self._file = folder_of_this_code(out) / "time_to_score.json"
        self._known = json.loads(self._file.read_text()) if self._file.exists() else {}
        self._file.parent.mkdir(parents=True, exist_ok=True)

    def results(self, task: Task, who: str, seed: int, limit: float) -> list[Result]:
        """For the task's goal, and for any further one."""
        name, goals = f"{task.env_id} {who} {seed}" + " warm" * self._are_warm, [task.goal]
        if who not in task.peers and task.further_goal is not None and not self._are_warm:
            goals.append(task.further_goal)
        known = [Result(**fields) for fields in self._known.get(name, [])]
        if not any(result.has_reached or result.seconds >= limit for result in known[:1]):
            with tempfile.TemporaryDirectory() as folder:
                command = self._command(task, who, seed, Path(folder))
                if self._are_warm:
                    watch(command, Path(folder), goals, COMPILING_SECONDS)
                known = watch(command, Path(folder), goals, limit)
            self._known[name] = [result._asdict() for result in known]
            self._file.write_text(json.dumps(self._known, indent=1))
        print(name, *known, file=sys.stderr, flush=True)
        return known

    def _command(self, task: Task, who: str, seed: int, folder: Path) -> list[str]:
        run_dir = str(folder / "run")
        if who in task.peers:
            library, algorithm = who.split()
            program = {
                "rltools": ["rltools_peer.py"],
                "rl_games": ["rl_games_peer.py"],
                "rejax": ["rejax_peer.py", "score", algorithm],
            }.get(library, ["peers.py", "score", library, algorithm])
            words = [*program[1:], task.env_id, str(seed), run_dir]
            return [self._peers_python, str(ROOT / "benchmarks" / program[0]), *words]
        script, *flags = f"{task.command} --env-id {task.env_id} --seed {seed}".split()
        root = ROOT
        if who != task.command:  # a commit
            copy_commit(who, root := folder / "code")
        return [sys.executable, str(root / script), *flags, "--run-dir", run_dir]


def median_seconds(results: list[Result]) -> float:
    return median(result.seconds if result.has_reached else math.inf for result in results)


def faster_peer(runs: Runs, task: Task, seed: int, limit: float) -> str:
    ranks = {}
    for peer in task.peers:
        (result,) = runs.results(task, peer, seed, limit)
        progress = -math.inf if result.score is None else result.score
        ranks[peer] = (0, result.seconds) if result.has_reached else (1, -progress)
        limit = min(limit, result.seconds) if result.has_reached else limit
    return min(ranks, key=ranks.__getitem__)


def measure(
    runs: Runs, name: str, task: Task, seeds: list[int], cutoff: float, peer_seeds: int
) -> float:
    """Prints the task's row. Returns the ratio, or the least that it can be."""
    ours = median_seconds([runs.results(task, task.command, seed, OUR_LIMIT)[0] for seed in seeds])
    if ours == math.inf:
        sys.exit(f"{task.command} did not reach {task.goal} on {name} with most seeds")
    limit, results, seeds = cutoff * ours, list[Result](), seeds[:peer_seeds]
    peer = faster_peer(runs, task, seeds[0], limit)
    for seed in seeds:
        if sum(not result.has_reached for result in results) <= len(seeds) // 2:  # else it is known
            results += runs.results(task, peer, seed, limit)
    over = "over " * (median_seconds(results) == math.inf)
    theirs = limit if over else median_seconds(results)
    cells = [name, f"{task.goal:,}", task.command, f"{ours:.1f}", peer.replace(SB3, "SB3")]
    print(
        "", *cells, f"{over}{theirs:.1f}", f"{over}{theirs / ours:.1f}x", "", sep=" | ", flush=True
    )
    return theirs / ours


def compare(runs: Runs, name: str, task: Task, seeds: list[int], commit: str) -> None:
    """Prints the time to the task's last goal, here and at that commit, in turns."""
    print(f"| {name}, seed | Steps | Seconds | Steps at {commit} | Its seconds |\n{'|---' * 5}|")
    seconds = []
    for seed in seeds:
        pair = [runs.results(task, who, seed, OUR_LIMIT)[-1] for who in (task.command, commit)]
        cells = [f"{x.steps:,} | {'over ' * (not x.has_reached)}{x.seconds:.0f}" for x in pair]
        print("", seed, *cells, "", sep=" | ", flush=True)
        seconds.append([result.seconds for result in pair])
    ours, theirs = zip(*seconds, strict=True)
    print(f"Median: {median(theirs) / median(ours):.2f}x. Slowest: {max(theirs) / max(ours):.2f}x.")


def main(argv: list[str]) -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--peers-python", type=os.path.abspath, default=sys.executable)
    parser.add_argument("--tasks", choices=TASKS, nargs="+", default=list(TASKS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--libraries", choices=LIBRARIES, nargs="+", default=LIBRARIES)
    parser.add_argument("--warm", action="store_true", help="with both sides' compiled code cached")
    parser.add_argument("--commit", type=hash_of, help="of this project, to race instead of peers")
    for flag, kind, default, meaning in [
        ("--cutoff", float, 10, "stop a peer at this multiple of our median"),
        ("--peer-seeds", int, 3, "how many of the seeds a peer runs"),
    ]:
        meaning += "; one number for all tasks, or one for each"
        parser.add_argument(flag, type=kind, nargs="+", default=[default], help=meaning)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    options = parser.parse_args(argv)
    count = len(options.tasks)
    limits = [
        given * count if not given[1:] else given for given in (options.cutoff, options.peer_seeds)
    ]
    if any(len(given) != count or not min(given) > 0 for given in limits):
        parser.error("--cutoff and --peer-seeds need a number above 0, or one for each of --tasks")

    races = []
    for name, cutoff, peer_seeds in zip(options.tasks, *limits, strict=True):
        peers = tuple(peer for peer in TASKS[name].peers if peer.split()[0] in options.libraries)
        if not peers:
            parser.error(f"none of these --libraries races on {name}")
        races.append((name, TASKS[name]._replace(peers=peers), options.seeds, cutoff, peer_seeds))

    runs = Runs(options.out, options.peers_python, options.warm)
    print_machine()
    if options.commit:
        for name in options.tasks:
            compare(runs, name, TASKS[name], options.seeds, options.commit)
        return
    print("| Task | Score | Command | Seconds | Faster peer | Its seconds | Ratio |")
    print("|---|---|---|---|---|---|---|")
    ratios = [measure(runs, *race) for race in races]
    print(f"Geometric mean: at least {geometric_mean(ratios):.2f}x. Worst: {min(ratios):.2f}x.")


if __name__ == "__main__":
    main(sys.argv[1:])
