"""A process that runs one group of environments, and answers its parent's calls."""

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from frugalrl.compute.stopping import STOP_SIGNALS
from frugalrl.envs import faults
from frugalrl.envs.group import Group, Seen, Stepped
from frugalrl.errors import explain, explanation
from frugalrl.logs.output import forgiving_output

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
                with faults.blaming_environment(env_id):
                    method, arguments = pickle.loads(message)
                    if group is None:
                        group = Group(*arguments)
                        answer = group.facts()
                    elif method == "step":
                        answer = _as_plain_values(group.step(_array(*arguments)))
                    else:
                        answer = getattr(group, method)(*arguments)
                    reply = _pickled(answer)
            except Exception as error:
                reply = cloudpickle.dumps(Failure(_portable(error), traceback.format_exc()))
            connection.send_bytes(reply)
    try:
        if group is not None:
            group.close()
    finally:
        if os.getppid() != parent:  # nobody else will end the simulator's own processes
            with suppress(OSError):
                sys.stdout.flush()
            os.killpg(0, signal.SIGKILL)


def _array(content: bytes, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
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
        return pickle.dumps(answer, pickle.HIGHEST_PROTOCOL)
    # An info may hold anything. What cannot cross to the parent goes as its repr.
    for seen in answer[:2] if type(answer) is tuple else [answer] * isinstance(answer, Seen):
        for info in seen[2] if seen else ():
            for key, value in info.items():
                try:
                    cloudpickle.dumps(value)
                except Exception:
                    info[key] = repr(value)
    return cloudpickle.dumps(answer)


def _portable(error: Exception) -> Exception:
    """The error itself if it survives pickling, which one with its own arguments may not."""
    with suppress(Exception):
        if explanation(pickle.loads(cloudpickle.dumps(error))) == explanation(error):
            return error
    message = explanation(error) or str(error)
    return faults.mark(explain(RuntimeError(message), message))
