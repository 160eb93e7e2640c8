"""Today's scripts on today's library, against the last release's on its own (Linux and macOS).

python benchmarks/against_release.py    # speed, memory and start-up in speed.py's cases

Every ratio is today's figure over the release's.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from harness import ROOT, print_machine, read_summary
from rich import box
from rich.console import Console
from rich.table import Table
from speed import CASES

RELEASE = "19cf89a"
STEPS = {  # the warm-up, and about two seconds of learning on two cores
    "dqn": 560,
    "dqn-cleanrl": 400,
    "dqn-laptop": 1_200,
    "dqn-wide": 2_400,
    "a3c": 2_400,
    "ppo-1": 6_144,
    "ppo-64": 24_576,
    "ddpg": 648,
    "td3": 552,
    "sac": 488,
    "sbeed": 10_240,
    "ppo-cartpole": 51_200,
    "rainbow-laptop": 1_200,
    "td7": 400,
}
WHY_STATES_DIFFER = {"a3c_pseudocount": "Its workers race"}
FIGURES = {  # a field of Result: its heading and its format
    "steps_per_second": ("Steps a second while learning", ",.0f"),
    "peak_megabytes": ("Peak resident memory, MB", ",.0f"),
    "first_step_seconds": ("Seconds to the first step, with a warm compilation cache", ".2f"),
}


class Result(NamedTuple):
    steps_per_second: float
    peak_megabytes: float
    first_step_seconds: float
    state_digest: str


class Pair(NamedTuple):
    today: Result
    release: Result


def extract_release(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"git cannot read commit {RELEASE} here. Give a copy of it as --release.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def train(code: Path, script: str, flags: str, scratch: Path) -> Result:
    """A new run of the script in `code`, on the library there. Runs share compiled code."""
    path = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
    env = os.environ | {"PYTHONPATH": path, "JAX_COMPILATION_CACHE_DIR": str(scratch / "compiled")}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        note, log, run_dir = (Path(folder, name) for name in ("note.json", "log", "run"))
        command = [sys.executable, "first_step.py", str(note), str(code / f"{script}.py")]
        command += [*flags.split(), "--eval-interval", "0", "--run-dir", str(run_dir)]
        started = time.time()
        with (
            log.open("wb") as output,
            subprocess.Popen(
                command, cwd=ROOT / "benchmarks", env=env, stdout=output, stderr=output
            ) as process,
        ):
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            sys.exit(f"{log.read_text()}\nfailed: {' '.join(command)}")

        noted, summary = json.loads(note.read_text()), read_summary(run_dir)
        if not all(Path(file).is_relative_to(code) for file in noted["files"]):
            sys.exit(f"{script}.py of {code} imported {noted['files']}")
        return Result(
            steps_per_second=summary["steps_per_second"],
            peak_megabytes=usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6,
            first_step_seconds=noted["first_step_at"] - started,
            state_digest=summary["state_digest"],
        )


def side_by_side(script: str, flags: str, release: Path, scratch: Path) -> Pair:
    """Both at once, so their times mean nothing."""
    run = partial(train, script=script, flags=flags, scratch=scratch)
    with ThreadPoolExecutor(2) as threads:
        return Pair(*threads.map(run, [ROOT, release]))


def in_turns(name: str, options: argparse.Namespace, release: Path, scratch: Path) -> list[Pair]:
    script = CASES[name].script
    flags = f"{CASES[name].flags} --total-timesteps {options.longer * STEPS[name]}"
    side_by_side(script, flags, release, scratch)  # fills the compilation cache
    pairs = []
    for number in range(options.pairs):
        order = (release, ROOT) if number % 2 else (ROOT, release)  # so a drift favours neither
        results = {code: train(code, script, flags, scratch) for code in order}
        pairs.append(Pair(today=results[ROOT], release=results[release]))
    return pairs


def figure_table(measured: dict[str, list[Pair]], figure: str) -> Table:
    """Medians over the pairs, and the range of the pairs' ratios."""
    title, style = FIGURES[figure]
    headings = "Case", "Today", "Release", "Ratio", "Lowest ratio", "Highest ratio"
    table = Table(*headings, title=title, box=box.MARKDOWN)
    for name, pairs in measured.items():
        today = [getattr(pair.today, figure) for pair in pairs]
        release = [getattr(pair.release, figure) for pair in pairs]
        ratios = [new / old for new, old in zip(today, release, strict=True)]
        values = [format(median(side), style) for side in (today, release)]
        table.add_row(name, *values, *(f"{pick(ratios):.2f}" for pick in (median, min, max)))
    return table


def digest_table(measured: dict[str, list[Pair]]) -> Table:
    table = Table("Case", "Equal", "Why not", title="The state at the end", box=box.MARKDOWN)
    for name, pairs in measured.items():
        if all(pair.today.state_digest == pair.release.state_digest for pair in pairs):
            table.add_row(name, "yes", "")
        else:
            table.add_row(name, "no", WHY_STATES_DIFFER.get(CASES[name].script, "Unexplained"))
    return table


def costs(options: argparse.Namespace, release: Path, scratch: Path) -> list[Table]:
    measured = {}
    for name in options.cases:
        print(f"measuring {name}", file=sys.stderr, flush=True)
        measured[name] = in_turns(name, options, release, scratch)
    return [*(figure_table(measured, figure) for figure in FIGURES), digest_table(measured)]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--release", type=Path, help=f"a folder that holds commit {RELEASE}")
    parser.add_argument("--cases", choices=STEPS, nargs="+", default=list(STEPS))
    parser.add_argument("--pairs", type=int, default=2, help="of runs in each case")
    parser.add_argument("--longer", type=int, default=1, help="multiply each case's steps by this")
    options = parser.parse_args(argv)
    if options.pairs < 1 or options.longer < 1:
        parser.error("--pairs and --longer must be 1 or more")
    if options.release and not (options.release / "frugalrl").exists():
        parser.error(f"{options.release} does not hold the release")

    print_machine()
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder).resolve()
        release = options.release or extract_release(scratch / "release")
        tables = costs(options, release.resolve(), scratch)
    Console(width=120).print(*tables)
    print(f"Took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main(sys.argv[1:])
