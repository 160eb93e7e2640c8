"""What Ray actors cost a run, and how many transitions one learner can take in from them (Linux).

python benchmarks/many_machines.py chunks  # their bytes, and how fast one core takes them in
python benchmarks/many_machines.py speed   # two actors against local collection

The second starts a cluster of two `ray start` nodes, each in namespaces of its own.
"""

import argparse
import itertools
import os
import pickle
import statistics
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import PONG, ROOT, make_parser, print_machine, read_rows, read_summary
from namespaces import ADDRESS, Cluster

from frugalrl import make_envs
from replay import Replay

ON_RAY = f"--num-actors 2 --ray-address {ADDRESS}"
SPEED_CASES = {
    "pong": f"dqn_atari.py --env-id {PONG} --preset laptop --total-timesteps 28000",
    "ddpg": "ddpg.py --env-id HalfCheetah-v4 --learning-starts 1000 --total-timesteps 7000",
}
NUM_ENVS, CHUNK_STEPS, CHUNKS, TAKEN_IN = 16, 32, 40, 2_000_000


def start(cluster: Cluster, line: str) -> subprocess.Popen[bytes]:
    script, *flags = line.split()
    return cluster.start([sys.executable, script, *flags], cwd=ROOT, stdout=subprocess.DEVNULL)


def mean_of(run_dir: Path, name: str, after: int) -> float:
    return statistics.fmean(r[name] for r in read_rows(run_dir, name) if r["global_step"] > after)


def chunks(options: argparse.Namespace) -> None:
    """Random play. Taking a chunk in is unpickling it, adding it and writing the replay's files."""

    def make_replay(alpha: float) -> Replay:
        return Replay(1_000_000, (4, 84, 84), np.uint8, stacked=True, alpha=alpha)

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    rng, pack, rows = np.random.default_rng(0), make_replay(0).packer(), NUM_ENVS * CHUNK_STEPS
    with make_envs(PONG, NUM_ENVS, 0, episodic_life=True) as envs:
        actions = rng.integers(envs.num_actions, size=(CHUNKS, CHUNK_STEPS, NUM_ENVS))
        sent = [pickle.dumps(pack((envs.step(a)[:6] for a in each), rows)) for each in actions]
    print(f"{statistics.fmean(map(len, sent)) / rows:.0f} bytes a transition")
    for _, alpha in itertools.product(range(options.trials), (0, 0.6)):
        with TemporaryDirectory() as folder:
            (replay := make_replay(alpha)).keep_in(Path(folder))
            started = time.perf_counter()
            for content in itertools.islice(itertools.cycle(sent), TAKEN_IN // rows):
                replay.add_chunk(pickle.loads(content), 0)
            rate = TAKEN_IN // rows * rows / (time.perf_counter() - started)
        print(f"alpha {alpha}: {rate:,.0f} transitions a second", flush=True)


def speed(options: argparse.Namespace) -> None:
    """The same steps and updates on the same cores. The cluster is up during both."""
    with Cluster() as cluster:
        cluster.add_node(), cluster.add_node()
        for case in options.cases:
            speeds: dict[str, list[int]] = {"": [], ON_RAY: []}
            for _, flags in itertools.product(range(options.trials), speeds):
                with TemporaryDirectory() as folder:
                    line = f"{SPEED_CASES[case]} {flags} --eval-interval 0 --run-dir {folder}"
                    if start(cluster, line).wait():
                        sys.exit(f"{line} failed")
                    summary = read_summary(Path(folder))
                    speeds[flags].append(round(summary["steps_per_second"]))
                    if flags:
                        describe(Path(folder), summary["global_step"] // 2)
            local, on_ray = speeds.values()
            share = statistics.median(b / a for a, b in zip(local, on_ray, strict=True))
            print(f"{case}: {on_ray} steps a second against {local} locally: {share:.0%}")


def describe(run_dir: Path, after: int) -> None:
    names = [name for name in read_rows(run_dir, "charts/SPS")[-1] if name.startswith("actors/")]
    names += ["time/actors", "time/transfer"]
    print(", ".join(f"{name} {mean_of(run_dir, name, after):.3g}" for name in names), flush=True)


if __name__ == "__main__":
    measures = {measure.__name__: measure for measure in (chunks, speed)}
    parser = make_parser(__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--cases", choices=SPEED_CASES, nargs="+", default=list(SPEED_CASES))
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_args()
    print_machine()
    measures[options.what](options)
