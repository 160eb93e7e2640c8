"""Steps a second on HalfCheetah-v4 at the same settings as Stable-Baselines3 and SBX.

python -m venv .venv-peers
.venv-peers/bin/pip install stable-baselines3 sbx-rl "gymnasium[mujoco]"
python benchmarks/continuous_against_peers.py .venv-peers/bin/python
"""

import argparse
import statistics
from typing import NamedTuple

from harness import peer_speed, print_machine, script_speed


class Case(NamedTuple):
    algorithm: str
    num_envs: int
    script: str
    flags: str  # beyond --preset cleanrl, to match the peers
    warm_up: int
    timed_steps: int  # for the peers; FrugalRL takes three times as many, for a like time


CASES = {
    "ppo-1": Case("PPO", 1, "ppo_continuous", "--no-clip-vloss", 2048, 4096),
    "ppo-64": Case("PPO", 64, "ppo_continuous", "--no-clip-vloss", 2048, 16384),
    "ddpg": Case("DDPG", 1, "ddpg", "--learning-starts 200 --policy-frequency 1", 400, 600),
    "td3": Case("TD3", 1, "td3", "--learning-starts 200", 400, 600),
    "sac": Case("SAC", 1, "sac", "--learning-starts 200", 400, 400),
}


def speed(case: Case, library: str, peers_python: str) -> float:
    if library != "frugalrl":
        arguments = case.algorithm, case.num_envs, case.warm_up, case.timed_steps
        return peer_speed(peers_python, "peer_continuous", library, *arguments)
    return script_speed(
        case.script,
        f"--env-id HalfCheetah-v4 --preset cleanrl --num-envs {case.num_envs} {case.flags} "
        f"--total-timesteps {case.warm_up + 3 * case.timed_steps}",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers_python")
    parser.add_argument("--cases", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_machine()
    for name in options.cases:
        speeds: dict[str, list[float]] = {"frugalrl": [], "sb3": [], "sbx": []}
        for _ in range(options.rounds):  # in turns, so that a slow spell of the machine hits all
            for library, measured in speeds.items():
                measured.append(round(speed(CASES[name], library, options.peers_python)))
        ours, *peers = map(statistics.median, speeds.values())
        print(f"{name}: {speeds}; against the faster peer: {ours / max(peers):.2f}x", flush=True)
