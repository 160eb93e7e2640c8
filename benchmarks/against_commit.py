"""Today's scripts on today's library, against those of another commit on its own (Linux).

python benchmarks/against_commit.py                  # against the last release
python benchmarks/against_commit.py --commit HEAD    # against what is committed
python benchmarks/against_commit.py --folder ../old --cases sac ppo-1 --pairs 5

Today's code is the working tree as it is at the start. Every ratio is today's figure over the
other's. Start-up lasts until the first row of metrics, with a warm compilation cache. Speed counts
from the first row that has a loss to the last.

A shared machine's speed drifts within seconds. So the two runs of a case take turns of a tenth of a
second, and each is charged only the time of its own turns. Two processes of the same code can still
differ by several per cent, so confirm a small difference with more --pairs, and read the ranges.
"""

import compileall
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple, NoReturn, Self

from harness import PONG, ROOT, copy_commit, make_parser, new_rows, print_machine, read_summary

RELEASE = "19cf89a"
TURN_SECONDS, POLL_SECONDS = 0.1, 0.005
PATIENCE_SECONDS = 300  # for a run's next row
WARM_ROWS = 3  # with a loss; by then a case has compiled all that it needs
# A save on the wall clock would come due in one run only. The memory plan has a deadline too, of
# 2 s, but needs about half of that in turns, and no run is held back before its first row.
SHARED = "--eval-interval 0 --checkpoint-seconds 1e9"


class Case(NamedTuple):
    script: str
    flags: str
    steps: int  # the warm-up, and about five seconds of learning on two cores
    log_interval: int  # about a turn; it divides the steps, and keeps in phase with the updates


# Learning starts just before the target first moves, so that this is compiled within WARM_ROWS.
DQN = f"--env-id {PONG} --learning-starts 984 --buffer-size 20000 --start-e 0.01"
PPO = "--preset cleanrl --no-clip-vloss"
CARTPOLE = (  # the same work on both sides, whatever their defaults
    "--num-steps 32 --num-minibatches 4 --update-epochs 4 --gamma 0.99 --ent-coef 0.01 "
    "--learning-rate 1e-3"
)
OFF_POLICY = "--preset cleanrl --learning-starts 192"
CASES = {
    "dqn": Case("dqn_atari", DQN, 1_760, 16),
    "dqn-laptop": Case("dqn_atari", f"{DQN} --preset laptop", 4_096, 64),
    "rainbow-laptop": Case("rainbow_atari", f"{DQN} --preset laptop", 2_816, 32),
    "a3c": Case("a3c_pseudocount", "--num-workers 1", 4_000, 80),  # several would race
    "ppo-cartpole": Case("ppo", CARTPOLE, 102_400, 2_048),
    "ppo-1": Case("ppo_continuous", PPO, 12_288, 256),
    "ppo-64": Case("ppo_continuous", f"{PPO} --num-envs 64", 49_152, 1_024),
    "ppo-defaults": Case("ppo_continuous", "", 49_152, 2_048),
    "ddpg": Case("ddpg", f"{OFF_POLICY} --policy-frequency 1", 1_152, 16),
    "td3": Case("td3", OFF_POLICY, 992, 16),
    "sac": Case("sac", OFF_POLICY, 832, 16),
    "sac-defaults": Case("sac", "--learning-starts 192", 832, 16),
    "td7": Case("td7", "--learning-starts 200 --no-keep-policy", 440, 10),
    "sbeed": Case("sbeed", "--env-id HalfCheetah-v4", 35_840, 512),
}


class Run:
    """A script's process, which is timed only while it is let run. It starts at its first turn."""

    def __init__(self, code: Path, case: Case, folder: Path) -> None:
        self._code, self._case = code, case
        self._dir, self._log = folder / "run", folder / "log"
        self._process: subprocess.Popen[bytes] | None = None
        self._read_to, self._last_row_at = 0, 0.0
        self.step, self.seconds = 0, 0.0
        self.start_up: float | None = None
        self.losses_at: dict[int, float] = {}  # for the step of each row with a loss, the seconds
        self.peak_bytes = 0
        self.is_cut_short = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process and not self.has_ended:
            self._send(signal.SIGKILL)  # which ends a stopped process too
            self._process.wait()

    @property
    def has_ended(self) -> bool:
        return self._process is not None and self._process.returncode is not None

    @property
    def state_digest(self) -> str:
        return read_summary(self._dir)["state_digest"]

    def go_on(self) -> None:
        if self._process:
            self._send(signal.SIGCONT)
            return
        script, flags, steps, interval = self._case
        flags += f" {SHARED} --total-timesteps {steps} --log-interval {interval}"
        command = [sys.executable, f"{script}.py", *flags.split(), "--run-dir", str(self._dir)]
        env = os.environ | {
            "PYTHONPATH": str(self._code),
            "PYTHONHASHSEED": "0",  # one thing less in which two processes differ
            "JAX_COMPILATION_CACHE_DIR": str(self._code / "compiled"),
        }
        with self._log.open("wb") as log:
            # With no `setsid`, so that if this program is killed, the kernel sends a stopped run
            # SIGHUP and SIGCONT.
            self._process = subprocess.Popen(
                command,
                cwd=self._code,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def cut_short(self) -> None:
        self.is_cut_short = True
        self._send(signal.SIGTERM)

    def take_turn(self) -> None:
        began = time.perf_counter()
        self.go_on()
        while time.perf_counter() - began < TURN_SECONDS:
            time.sleep(POLL_SECONDS)
            self.read_rows(self.seconds + time.perf_counter() - began)
        self._send(signal.SIGSTOP)
        self.wait(os.WUNTRACED)  # until all its threads stand still
        self.seconds += time.perf_counter() - began
        self.read_rows(self.seconds)

    def read_rows(self, seconds: float) -> None:
        """Those that are new were written at about this time of the run's own."""
        rows, self._read_to = new_rows(self._dir / "metrics.jsonl", self._read_to)
        for row in rows:
            self.step, self._last_row_at = row["global_step"], seconds
            if self.start_up is None:
                self.start_up = seconds
            if any(name.startswith("losses/") for name in row):
                self.losses_at[self.step] = seconds
        if seconds - self._last_row_at > PATIENCE_SECONDS:
            self._fail(f"has logged nothing for {PATIENCE_SECONDS} s")

    def wait(self, options: int) -> None:
        """Unlike Popen's own, this can wait for a stop, and gives the peak memory at the end."""
        assert self._process
        pid, status, usage = os.wait4(self._process.pid, options)
        if pid and not os.WIFSTOPPED(status):
            self._process.returncode = os.waitstatus_to_exitcode(status)
            self.peak_bytes = usage.ru_maxrss * 1024
            has_obeyed = self.is_cut_short and self._process.returncode == 128 + signal.SIGTERM
            if self._process.returncode and not has_obeyed:
                self._fail(f"ended with status {self._process.returncode}")

    def _send(self, number: int) -> None:
        assert self._process
        os.killpg(self._process.pid, number)

    def _fail(self, what: str) -> NoReturn:
        sys.exit(f"{self._log.read_text()}\n{self._code.name}/{self._case.script}.py {what}")


@contextmanager
def new_runs(codes: list[Path], case: Case) -> Iterator[list[Run]]:
    with ExitStack() as stack:
        folders = [Path(stack.enter_context(tempfile.TemporaryDirectory())) for _ in codes]
        pairs = zip(codes, folders, strict=True)
        yield [stack.enter_context(Run(code, case, folder)) for code, folder in pairs]


def warm_up(runs: list[Run]) -> None:
    """Fills the compilation caches, with both runs at once.

    They are cut short by a signal, because --total-timesteps can be a part of a compiled program.
    """
    began = time.perf_counter()
    for run in runs:
        run.go_on()
    while running := [run for run in runs if not run.has_ended]:
        time.sleep(TURN_SECONDS)
        for run in running:
            run.read_rows(time.perf_counter() - began)
            if len(run.losses_at) >= WARM_ROWS and not run.is_cut_short:
                run.cut_short()
            run.wait(os.WNOHANG)


def run_in_turns(runs: list[Run]) -> None:
    """The turn goes to the run that is behind, and at a tie to the one that has waited.

    So both take the same steps in the same spell of the machine, however their speeds differ.
    """
    waiting = list(runs)
    while waiting:
        run = min(waiting, key=lambda run: run.step)
        waiting.remove(run)
        run.take_turn()
        if not run.has_ended:
            waiting.append(run)


def speed(run: Run) -> float:
    first, last = min(run.losses_at), max(run.losses_at)
    return (last - first) / (run.losses_at[last] - run.losses_at[first])


class Result(NamedTuple):
    steps_per_second: float
    start_up: float
    peak_megabytes: float
    state_digest: str


def result_of(run: Run) -> Result:
    assert run.start_up and len(run.losses_at) > 1, "the case has too few steps"
    return Result(speed(run), run.start_up, run.peak_bytes / 1e6, run.state_digest)


def time_pair(codes: list[Path], case: Case) -> dict[Path, Result]:
    """A pair in which anything had to be compiled does not count."""

    def compiled() -> set[Path]:
        return {entry for code in codes for entry in code.glob("compiled/*")}

    for _ in range(2):
        before = compiled()
        with new_runs(codes, case) as runs:
            run_in_turns(runs)
            late = sorted({entry.name.split("-")[0] for entry in compiled() - before})
            if not late:
                return dict(zip(codes, map(result_of, runs), strict=True))
        print(f"{case.script}.py compiled {', '.join(late)} while it was timed", file=sys.stderr)
    sys.exit("the compilation cache does not hold what it was given")


FIGURES = {  # a field of Result: its heading and its format
    "steps_per_second": ("Steps/s", ",.0f"),
    "start_up": ("Start-up, s", ".2f"),
    "peak_megabytes": ("Peak MB", ",.0f"),
}


def compare(today: Path, other: Path, case: Case, count: int) -> list[str]:
    """The cells of a row: medians over the pairs, with the range of their ratios."""
    with new_runs([today, other], case) as runs:
        warm_up(runs)
    orders = [other, today], [today, other]  # so that going first favours neither
    pairs = [time_pair(orders[number % 2], case) for number in range(count)]
    cells = []
    for figure, (_, style) in FIGURES.items():
        ours = [getattr(pair[today], figure) for pair in pairs]
        theirs = [getattr(pair[other], figure) for pair in pairs]
        ratios = [new / old for new, old in zip(ours, theirs, strict=True)]
        spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if count > 1 else ""
        cells += [format(median(side), style) for side in (ours, theirs)]
        cells.append(f"{median(ratios):.3f}{spread}")
    is_same = all(pair[today].state_digest == pair[other].state_digest for pair in pairs)
    return [*cells, "yes" if is_same else "no"]


def copy_folder(source: Path, target: Path) -> None:
    shutil.copytree(
        source / "frugalrl", target / "frugalrl", ignore=shutil.ignore_patterns("__pycache__")
    )
    for file in source.glob("*.py"):
        shutil.copy(file, target)


def print_row(*values: str) -> None:
    print(f"| {' | '.join(values)} |", flush=True)


def main(argv: list[str]) -> None:
    parser = make_parser(__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--commit", default=RELEASE, help="by default the last release")
    source.add_argument("--folder", type=Path, help="that holds the other scripts and library")
    parser.add_argument("--cases", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--pairs", type=int, default=1, help="of runs in each case")
    parser.add_argument("--longer", type=int, default=1, help="multiply each case's steps by this")
    options = parser.parse_args(argv)
    if options.pairs < 1 or options.longer < 1:
        parser.error("--pairs and --longer must be 1 or more")
    if options.folder and not (options.folder / "frugalrl/__init__.py").exists():
        parser.error(f"{options.folder} does not hold the library")

    started = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        today, other = Path(scratch, "today"), Path(scratch, "other")
        copy_folder(ROOT, today)
        if options.folder:
            copy_folder(options.folder, other)
        else:
            copy_commit(options.commit, other)
        compileall.compile_dir(scratch, quiet=1)  # as after an install, or start-up would differ

        print_machine()
        headings = [cell for name, _ in FIGURES.values() for cell in (name, "Other's", "Ratio")]
        print_row("Case", *headings, "Same state")
        print_row(*["---"] * (len(headings) + 2))
        for name in options.cases:
            case = CASES[name]._replace(steps=options.longer * CASES[name].steps)
            print_row(name, *compare(today, other, case, options.pairs))
    print(f"Took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the runs are ended, as on Ctrl-C
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    main(sys.argv[1:])
