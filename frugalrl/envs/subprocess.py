"""Groups of Gymnasium environments in worker processes, which together act as one group.

Each worker runs a SyncVectorEnv. AsyncVectorEnv takes a process for every environment, makes one
more in the parent, and either forks, which the threads of JAX and envpool forbid, or imports the
training script again in each worker.
"""

import dataclasses
import itertools
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import optree
import psutil
from gymnasium.envs.registration import EnvSpec, load_env_creator

from frugalrl import errors
from frugalrl.envs.gymnasium import Facts, Group, Seen, Stepped
from frugalrl.envs.pickling import Credentials
from frugalrl.envs.single import Recipe
from frugalrl.envs.wrappers import Statistics
from frugalrl.errors import UsageError, explain, explanation
from frugalrl.signals import STOP_SIGNALS, is_overdue
from frugalrl.terminal import forgiving_output

_PROGRAM = """\
import sys
descriptor, parent, env_id, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from frugalrl.envs.subprocess import serve
serve(int(descriptor), int(parent), env_id)
"""
_chained = itertools.chain.from_iterable
_PACKAGE_HOME = str(Path(__file__).absolute().parents[2])


class WorkerTraceback(Exception):
    """Stands as the cause of an error that was raised in a worker."""


class Worker:
    def __init__(self, env_id: str, rows: slice) -> None:
        self.rows = rows  # of the environments that it runs
        self.owes_answer = False
        self._env_id = env_id
        self.connection, far_end = Pipe()
        self._poll = select.poll()  # the connection's own makes a new selector each time
        self._poll.register(self.connection, select.POLLIN)
        arguments = [str(far_end.fileno()), str(os.getpid()), env_id, *map(str, sys.path)]
        # Inherited, so that no signal ends the worker before it has its handlers.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *arguments, _PACKAGE_HOME],
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
            far_end.close()

    def ask(self, message: bytes) -> None:
        if self.owes_answer:  # the wait for it was interrupted
            self.answer()
        self.owes_answer, self._asked_at = True, time.monotonic()
        with suppress(OSError):  # if it has died, `answer` says so
            self.connection.send_bytes(message)

    def answer(self) -> Any:
        try:
            # A child of the worker's may hold the connection open after its death.
            while not self._poll.poll(500):
                if self.process.poll() is not None:
                    raise EOFError
                if is_overdue(self._asked_at):
                    return Failure(errors.hung_environment(self._env_id), "")
            reply = self.connection.recv_bytes()
        except (EOFError, OSError):
            return Failure(
                errors.environment_fault(self._env_id, self._cause_of_death(), RuntimeError), ""
            )
        self.owes_answer = False
        return pickle.loads(reply)

    def _cause_of_death(self) -> str:
        try:
            status = self.process.wait(CLOSING_SECONDS)
        except subprocess.TimeoutExpired:
            return "cut the connection to its worker process"
        if status >= 0:
            return f"ended its worker process with the exit status {status}"
        hint = ", as the system does when memory runs out" if -status == signal.SIGKILL else ""
        return f"lost its worker process, which was killed by {signal.Signals(-status).name}{hint}"


class Processes:
    """Has the methods of `Group`."""

    def __init__(self, recipe: Recipe, seeds: list[int], count: int) -> None:
        recipe = _portable_recipe(recipe)
        edges = [len(seeds) * index // count for index in range(count + 1)]
        shares = [slice(*pair) for pair in itertools.pairwise(edges)]
        try:
            messages = [cloudpickle.dumps(("make", (recipe, seeds[rows]))) for rows in shares]
        except Exception as error:
            raise UsageError(
                f"--env-processes: {recipe.request.env_id} cannot be sent to another process "
                f"({error}). Define it in a module of its own."
            ) from error
        self._workers: list[Worker] = []
        self.close = weakref.finalize(self, _end, self._workers)  # at the program's exit too
        try:
            for rows in shares:
                self._workers.append(Worker(recipe.request.env_id, rows))
            self._facts, *others = _call(self._workers, messages)
            if any(facts != self._facts for facts in others):
                raise errors.environment_fault(
                    recipe.request.env_id, "has other spaces in each of its copies"
                )
        except BaseException:
            self.close()
            raise

    def facts(self) -> Facts:
        return self._facts

    def start(self, seeds: list[int]) -> Seen:
        return _joined(self._call("start", seeds))

    def step(self, actions: Any) -> Stepped:
        messages = [_step_message(actions, worker.rows) for worker in self._workers]
        lasts, resets, *columns = zip(*_call(self._workers, messages), strict=True)
        rewards, terminated, truncated = (np.array(list(_chained(x))) for x in columns)
        after_resets = None
        if any(resets):
            after_resets = self._seen([new or old for new, old in zip(resets, lasts, strict=True)])
        return Stepped(self._seen(lasts), rewards, terminated, truncated, after_resets)

    def plan_seeds(self, seeds: list[int | None]) -> None:
        self._call("plan_seeds", seeds)

    def reseed(self, seeds: list[int | None]) -> Seen:
        return _joined(self._call("reseed", seeds))

    def hold(self, is_held: list[bool]) -> None:
        self._call("hold", is_held)

    def memory(self) -> float:
        """Of the whole processes, as each has its own copy of the libraries."""
        return sum(psutil.Process(w.process.pid).memory_info().rss for w in self._workers)

    def seen(self) -> Seen:
        return _joined(self._call("seen"))

    def snapshot(self) -> list[Any]:
        return self._call_living("snapshot", otherwise=None)

    def restart(self, snapshot: list[Any], seeds: list[int | None]) -> Seen:
        return _joined(self._call("restart", snapshot, seeds))

    def saved_size(self) -> int | str:
        return self._call_first("saved_size")

    def save(self, paths: list[Path], credentials: list[Credentials]) -> list[str | None]:
        lost = "its worker process had died or hung"
        return self._call_living("save", paths, credentials, otherwise=lost)

    def load(self, paths: list[Path | None], credentials: list[Credentials]) -> list[str | None]:
        return list(_chained(self._call("load", paths, credentials)))

    def statistics(self) -> Statistics:
        """Of the first environment whose worker still answers."""
        for worker in self._workers:
            if not worker.owes_answer:
                worker.ask(pickle.dumps(("statistics", ())))
                if not isinstance(answer := worker.answer(), Failure):
                    return answer
        return {}

    def set_statistics(self, statistics: list[Statistics]) -> None:
        self._call("set_statistics", statistics)

    def goal_reward_reads_info(self) -> bool:
        return self._call_first("goal_reward_reads_info")

    def goal_rewards(self, achieved: Any, desired: Any, infos: Any) -> np.ndarray:
        return self._call_first("goal_rewards", achieved, desired, infos)

    def ram(self) -> np.ndarray:
        return np.concatenate(self._call("ram"))

    def render(self) -> np.ndarray:
        return self._call_first("render")

    def _seen(self, shares: Sequence[Any]) -> Seen:
        contents, masks, infos = zip(*shares, strict=True)
        arrays = [
            np.frombuffer(bytearray().join(pieces), part.space.dtype).reshape(-1, *part.space.shape)
            for part, pieces in zip(
                self._facts.parts.arrays, zip(*contents, strict=True), strict=True
            )
        ]
        return Seen(arrays, list(_chained(masks)), list(_chained(infos)))

    def _call_first(self, method: str, *arguments: Any) -> Any:
        return _call(self._workers[:1], [pickle.dumps((method, arguments))])[0]

    def _call_living(self, method: str, *columns: Any, otherwise: Any) -> list[Any]:
        """An answer for each environment, also after a worker has died or hung."""
        answers: list[Any] = []
        for worker in self._workers:
            answer = None
            if not worker.owes_answer:
                worker.ask(pickle.dumps((method, [column[worker.rows] for column in columns])))
                answer = worker.answer()
            if isinstance(answer, Failure) and not worker.owes_answer:  # such as a full disk
                raise answer.error
            count = worker.rows.stop - worker.rows.start
            answers += answer if isinstance(answer, list) else [otherwise] * count
        return answers

    def _call(self, method: str, *columns: Any) -> list[Any]:
        """Each worker gets its own rows of the arguments."""
        shares = [[column[worker.rows] for column in columns] for worker in self._workers]
        return _call(self._workers, [pickle.dumps((method, share)) for share in shares])


def _call(workers: Sequence[Worker], messages: Sequence[bytes]) -> list[Any]:
    for worker, message in zip(workers, messages, strict=True):
        worker.ask(message)
    answers = [worker.answer() for worker in workers]
    for answer in answers:
        if isinstance(answer, Failure):
            raise answer.error from (WorkerTraceback(f"\n{answer.trace}") if answer.trace else None)
    return answers


def _end(workers: Sequence[Worker]) -> None:
    for worker in workers:
        worker.connection.close()
    deadline = time.monotonic() + CLOSING_SECONDS
    try:
        for worker in workers:
            with suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(deadline - time.monotonic(), 0))
    finally:
        for worker in workers:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.process.pid, signal.SIGKILL)  # with what it has started
            worker.process.wait()


def _joined(shares: Sequence[Seen]) -> Seen:
    return Seen(
        arrays=[np.concatenate(part) for part in zip(*(x.arrays for x in shares), strict=True)],
        masks=[mask for share in shares for mask in share.masks],
        infos=[info for share in shares for info in share.infos],
    )


def _portable_recipe(recipe: Recipe) -> Recipe:
    """What the script itself defines goes by value, so that no worker has to run the script."""
    source = recipe.source
    if isinstance(source, EnvSpec) and str(source.entry_point).startswith("__main__:"):
        creator: Any = load_env_creator(str(source.entry_point))
        source = dataclasses.replace(source, entry_point=creator)
    for maker in (source.entry_point if isinstance(source, EnvSpec) else source, *recipe.wrappers):
        name = getattr(maker, "__module__", None) or "__main__"
        if name != "__main__" and name in sys.modules and not _can_be_imported(name):
            cloudpickle.register_pickle_by_value(sys.modules[name])  # a script loaded from its file
    return dataclasses.replace(recipe, source=source)


def _can_be_imported(module: str) -> bool:
    package = module.partition(".")[0]
    return any(finder.find_spec(package, None) for finder in sys.meta_path)


# A worker's side

CLOSING_SECONDS = 3.0  # for the environments to close, before their process is killed


class Failure(NamedTuple):
    error: Exception
    trace: str


@forgiving_output()
def serve(descriptor: int, parent: int, env_id: str) -> None:
    # Slurm signals every process of a job. The parent saves first, and then closes this one.
    # A handler, because the simulator's own processes would inherit SIG_IGN.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    os.set_inheritable(descriptor, False)
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()

    connection, group = Connection(descriptor), None
    answer: Any
    with suppress(EOFError, OSError):  # the parent has closed its end, or is gone
        while True:
            message = connection.recv_bytes()
            try:
                with errors.blaming_environment(env_id):
                    method, arguments = pickle.loads(message)
                    if group is None:
                        group = Group(*arguments)
                        answer = group.facts()
                    elif method == "step":
                        answer = _as_plain_values(group.step(_actions_of(arguments)))
                    else:
                        answer = getattr(group, method)(*arguments)
                    reply = _pickled(answer)
            except Exception as error:
                reply = cloudpickle.dumps(Failure(_portable_error(error), traceback.format_exc()))
            connection.send_bytes(reply)
    try:
        if group is not None:
            group.close()
    finally:
        if os.getppid() != parent:  # nobody else will end the simulator's own processes
            with suppress(OSError):
                sys.stdout.flush()
            os.killpg(0, signal.SIGKILL)


def _step_message(actions: Any, rows: slice) -> bytes:
    if isinstance(actions, np.ndarray):  # as bytes, which pickle faster
        share = actions[rows]
        return pickle.dumps(("step", (share.tobytes(), share.dtype.str, share.shape)))
    return pickle.dumps(("step", (optree.tree_map(lambda batch: batch[rows], actions),)))


def _actions_of(arguments: tuple[Any, ...]) -> Any:
    if len(arguments) == 1:  # dicts and tuples of batches
        return arguments[0]
    content, dtype, shape = arguments
    return np.frombuffer(bytearray(content), dtype).reshape(shape)


def _as_plain_values(stepped: Stepped) -> tuple[Any, ...]:
    """With bytes and lists for arrays, which pickle in a tenth of the time."""
    seen = [
        ([batch.tobytes() for batch in x.arrays], x.masks, x.infos) if x else None
        for x in (stepped.last, stepped.after_resets)
    ]
    return *seen, stepped.rewards.tolist(), stepped.terminated.tolist(), stepped.truncated.tolist()


def _end_with(parent: int) -> None:
    """For an environment that hangs while the parent is killed."""
    while os.getppid() == parent:
        time.sleep(0.5)
    time.sleep(CLOSING_SECONDS)
    os.killpg(0, signal.SIGKILL)  # this process leads a group of its own


def _pickled(answer: Any) -> bytes:
    with suppress(Exception):
        return cloudpickle.dumps(answer)
    # An info may hold anything. What cannot cross to the parent goes as its repr.
    for seen in answer[:2] if type(answer) is tuple else [answer] * isinstance(answer, Seen):
        for info in seen[2] if seen else ():
            for key, value in info.items():
                try:
                    cloudpickle.dumps(value)
                except Exception:
                    info[key] = repr(value)
    return cloudpickle.dumps(answer)


def _portable_error(error: Exception) -> Exception:
    """The error itself if it survives pickling, which one with its own arguments may not."""
    with suppress(Exception):
        if explanation(pickle.loads(cloudpickle.dumps(error))) == explanation(error):
            return error
    message = explanation(error) or str(error)
    return errors.as_environments_fault(explain(RuntimeError(message), message))
