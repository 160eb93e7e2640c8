"""Steps a second of `--preset cleanrl` on Pong, against Stable-Baselines3 and SBX.

python -m venv .venv-peers
.venv-peers/bin/pip install stable-baselines3 sbx-rl ale-py opencv-python-headless
python benchmarks/dqn_against_peers.py .venv-peers/bin/python
"""

import argparse
import statistics

from harness import PONG, dqn_speed, peer_speed, print_machine

# All three get a short warm-up and a small replay, and explore as they do for 90% of a full run.
WARM_UP, BUFFER, EPSILON = 1_000, 20_000, 0.01
TIMED_STEPS = {"frugalrl": 3_000, "sb3": 2_000, "sbx": 400}  # about half a minute each


def speed(library: str, peers_python: str) -> float:
    total = WARM_UP + TIMED_STEPS[library]
    if library == "frugalrl":
        return dqn_speed(
            f"--env-id {PONG} --preset cleanrl --learning-starts {WARM_UP} --buffer-size {BUFFER} "
            f"--start-e {EPSILON} --total-timesteps {total}"
        )
    return peer_speed(peers_python, "peer_dqn", library, WARM_UP, total, BUFFER, EPSILON)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers_python")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print_machine()
    speeds: dict[str, list[float]] = {library: [] for library in TIMED_STEPS}
    for _ in range(options.rounds):  # in turns, so that a slow spell of the machine hits all
        for library, measured in speeds.items():
            measured.append(speed(library, options.peers_python))
            print(f"{library}: {measured[-1]:.1f} steps/s", flush=True)
    ours, *peers = map(statistics.median, speeds.values())
    print(f"median against the faster peer's: {ours / max(peers):.2f}x")
