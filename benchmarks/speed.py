"""Each script's steps a second, beside its ceilings and the peers that are installed.

python benchmarks/speed.py

The peers may have an environment of their own:

python -m venv .venv-peers
.venv-peers/bin/pip install sb3-contrib sbx-rl "gymnasium[mujoco]" ale-py opencv-python-headless
python benchmarks/speed.py --peers-python .venv-peers/bin/python
"""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import psutil
from harness import PONG, ROOT
from rich import box
from rich.console import Console
from rich.table import Table

from frugalrl.compute.machine import core_count


class Case(NamedTuple):
    script: str
    flags: str
    peer: str = ""  # the algorithm and the number of environments, where the settings match
    libraries: tuple[str, ...] = ("stable_baselines3", "sbx")  # that have that algorithm


# Short warm-ups, and DQN explores as it does for most of a full run.
DQN = f"--env-id {PONG} --learning-starts 200 --buffer-size 20000 --start-e 0.01"
PPO = "--preset cleanrl --no-clip-vloss"
OFF_POLICY = "--preset cleanrl --learning-starts 200"
CASES = {
    "dqn": Case("dqn_atari", DQN),
    "dqn-cleanrl": Case("dqn_atari", f"{DQN} --preset cleanrl", "DQN 1"),
    "dqn-laptop": Case("dqn_atari", f"{DQN} --preset laptop"),
    "dqn-wide": Case(
        "dqn_atari", f"{DQN} --preset laptop --num-envs 32 --batch-size 128 --train-frequency 32"
    ),
    "a3c": Case("a3c_pseudocount", ""),
    "ppo-1": Case("ppo_continuous", PPO, "PPO 1"),
    "ppo-64": Case("ppo_continuous", f"{PPO} --num-envs 64", "PPO 64"),
    "ppo-cartpole": Case("ppo", "--total-timesteps 1e7", "PPO-cartpole 16"),
    "ppo-recurrent": Case(
        "ppo", "--total-timesteps 1e7 --recurrent", "PPO-recurrent 16", ("sb3_contrib",)
    ),
    "ppo-pong": Case("ppo", f"--env-id {PONG} {PPO}", "PPO-pong 8"),
    "ddpg": Case("ddpg", f"{OFF_POLICY} --policy-frequency 1", "DDPG 1"),
    "td3": Case("td3", OFF_POLICY, "TD3 1"),
    "sac": Case("sac", OFF_POLICY, "SAC 1"),
    "sbeed": Case("sbeed", "--env-id HalfCheetah-v4"),
    "rainbow-laptop": Case("rainbow_atari", f"{DQN} --preset laptop"),
    # With a kept policy, playing and learning alternate too slowly for a short trial.
    "td7": Case("td7", "--learning-starts 200 --no-keep-policy"),
}
# At the default 4 samples a step the emulators would be all that is measured.
SAMPLES_PER_STEP = 128
PIPELINE = Case(
    "dqn_atari",
    f"{DQN} --learning-starts 4000 --train-frequency 1 --batch-size {SAMPLES_PER_STEP}",
)
PEERS = {"stable_baselines3": "SB3", "sb3_contrib": "SB3", "sbx": "SBX"}
LIBRARIES = "frugalrl jax flax envpool numpy stable-baselines3 sb3-contrib sbx-rl torch gymnasium"
VERSIONS = """
import importlib.metadata, json, sys
found = {d.name.replace("_", "-"): d.version for d in importlib.metadata.distributions()}
print(json.dumps({name: found[name] for name in sys.argv[1:] if name in found}))
"""


Ask = Callable[..., Any]


@contextmanager
def program(*command: object, **options: Any) -> Iterator[Ask]:
    """Gives `ask(*words)`, which sends any words as a line and returns the next line of JSON."""
    words, pipe = list(map(str, command)), subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            words, stdin=pipe, stdout=pipe, stderr=errors, text=True, **options
        ) as child,
    ):

        def ask(*question: object) -> Any:
            assert child.stdout
            if question:
                print(*question, file=child.stdin, flush=True)
            if not (answer := child.stdout.readline()):
                errors.seek(0)
                sys.exit(f"{errors.read()}\nfailed: {' '.join(words)}")
            return json.loads(answer)

        try:
            yield ask
        finally:
            child.kill()


@contextmanager
def script(case: Case, scratch: str) -> Iterator[tuple[Ask, dict[str, Any]]]:
    """A new run, and what is known at its first step. Runs in one folder share compiled code."""
    command = sys.executable, ROOT / "benchmarks/ceilings.py", *["--no-op"] * (case is PIPELINE)
    flags = *case.flags.split(), "--eval-interval", 0, "--run-dir", tempfile.mkdtemp(dir=scratch)
    env, started = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{scratch}/compiled"}, time.time()
    with program(*command, ROOT / f"{case.script}.py", *flags, env=env) as ask:
        facts = ask()
        facts["first_step_seconds"] = facts.pop("first_step_at") - started
        yield ask, facts


def bound(environments: float, update: float, device: str) -> float:
    """On a CPU the two share the cores, so their costs add up."""
    return 1 / (1 / environments + 1 / update) if device == "cpu" else min(environments, update)


def measure(case: Case, options: argparse.Namespace, peers: dict[str, Ask]) -> dict[str, Any]:
    ours, theirs = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        with script(case, scratch) as (ask, result):
            ask()  # until it is warm
            # In turns, so that a slow spell of the machine hits all.
            for _ in range(options.rounds):
                for part, speed in ask(options.seconds).items():
                    ours[part].append(speed)
                for name in filter(peers.get, case.libraries if case.peer else ()):
                    theirs[PEERS[name]].append(peers[name](name, case.peer, options.seconds))
        result |= {**ours, "peers": theirs}
        if case is PIPELINE:
            return result
        with script(case, scratch) as (_, again):
            result["cached_first_step_seconds"] = again["first_step_seconds"]
    ceilings = zip(result["environments"], result["update"], strict=True)
    result["bound"] = [bound(envs, update, result["platform"]) for envs, update in ceilings]
    return result | {"command": f"{case.script}.py {case.flags}"}


def table(results: dict[str, Any]) -> Table:
    headings = ["Case", "Steps/s", "Environments alone", "Update alone", "Of the bound"]
    headings += ["SB3", "SBX", "Against the faster"]
    headings += ["First step, s", "First step with a cache, s"]
    drawn = Table(*headings, box=box.MARKDOWN)
    for name, result in results.items():
        ours, peers = median(result["script"]), {k: median(v) for k, v in result["peers"].items()}
        shares = [a / b for a, b in zip(result["script"], result["bound"], strict=True)]
        drawn.add_row(
            name,
            *(f"{median(result[key]):,.0f}" for key in ("script", "environments", "update")),
            f"{median(shares):.0%}",
            *(f"{peers[peer]:,.0f}" if peer in peers else "" for peer in ("SB3", "SBX")),
            f"{ours / max(peers.values()):.2f}x" if peers else "",
            f"{result['first_step_seconds']:.1f}",
            f"{result['cached_first_step_seconds']:.1f}",
        )
    return drawn


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    names = [*CASES, "pipeline"]
    parser.add_argument("--peers-python", type=os.path.abspath, default=sys.executable)
    parser.add_argument("--cases", choices=names, nargs="+", default=names)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--seconds", type=float, default=1, help="of training in each round")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/speed.json"))
    options, started = parser.parse_args(argv), time.monotonic()
    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be above 0")
    options.out.parent.mkdir(parents=True, exist_ok=True)

    ours, theirs = versions(sys.executable), versions(options.peers_python)
    packages = zip(PEERS, ("stable-baselines3", "sb3-contrib", "sbx-rl"), strict=True)
    peers = [peer for peer, package in packages if package in theirs]
    report: dict[str, Any] = {
        "hardware": {
            "processor": cpuinfo(),
            "cores": core_count(),
            "memory_bytes": psutil.virtual_memory().total,
        },
        "versions": {"python": platform.python_version(), **ours},
        "peer_versions": theirs if peers else {},
        "cases": {},
    }
    with ExitStack() as stack:
        if peers:
            ask_peer = stack.enter_context(
                program(options.peers_python, ROOT / "benchmarks/peer.py")
            )
            ask_peer()
        for name in options.cases:
            print(f"measuring {name}", file=sys.stderr, flush=True)
            result = measure(CASES.get(name, PIPELINE), options, {peer: ask_peer for peer in peers})
            if name in CASES:
                report["cases"][name] = result
            else:
                report["pipeline"] = [SAMPLES_PER_STEP * speed for speed in result["script"]]
            report["hardware"]["device"] = result["device"]
            report["seconds"] = time.monotonic() - started
            options.out.write_text(json.dumps(report, indent=2))

    Console(width=180).print(table(report["cases"]))
    if "pipeline" in report:
        print(f"DQN with no update: {median(report['pipeline']):,.0f} sampled transitions a second")
    print(f"{report['hardware']}\nTook {report['seconds']:.0f} s. Every round: {options.out}")


def versions(python: str) -> dict[str, str]:
    with program(python, "-c", VERSIONS, *LIBRARIES.split()) as ask:
        return ask()


def cpuinfo() -> str:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    wanted = [line for line in lines if line.startswith(("model name", "cpu family"))][:2]
    return "; ".join(" ".join(line.split()) for line in wanted) or platform.processor()


if __name__ == "__main__":
    main(sys.argv[1:])
