"""Errors that are the environment's, after which a run's own state is whole and can be saved."""

import functools
import traceback

import numpy as np

from frugalrl.compute.stopping import PATIENCE_SECONDS
from frugalrl.errors import ErrorT, UsageError, blaming, explain, warn

_LARGEST_FLOAT = np.finfo(np.float32).max
_FEW = 4096  # with more numbers BLAS may wake its threads

warn_once = functools.cache(warn)  # each evaluation makes the environments anew


def mark(error: ErrorT) -> ErrorT:
    vars(error)["is_environments_fault"] = True
    return error


def is_marked(error: BaseException) -> bool:
    return vars(error).get("is_environments_fault", False)


def fault(env_id: str, deed: str, kind: type[Exception] = ValueError) -> Exception:
    message = f"the environment {env_id} {deed}"
    return mark(explain(kind(message), message))


def hung(env_id: str) -> Exception:
    deed = f"did not answer for {PATIENCE_SECONDS} s after the signal to stop"
    return fault(env_id, deed, TimeoutError)


class blaming_environment(blaming):
    def __init__(self, env_id: str) -> None:
        super().__init__(f"the environment {env_id}")
        self._env_id = env_id

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, SystemExit):  # which would pass for the script's own decision
            place = traceback.extract_tb(error.__traceback__)[-1]
            deed = f"tried to end the program ({place.filename}, line {place.lineno})"
            raise fault(self._env_id, deed, RuntimeError) from error
        if isinstance(error, Exception) and not isinstance(error, UsageError):
            super().__exit__(kind, mark(error), trace)


def check_floats(env_id: str, what: str, batch: np.ndarray) -> None:
    if batch.size <= _FEW and np.vdot(batch, batch).item() < 1e30:  # the quickest test there is
        return
    if batch.min() >= -_LARGEST_FLOAT and batch.max() <= _LARGEST_FLOAT:
        return
    flaw = "NaN" if np.isnan(batch).any() else "a number that is infinite or too large for 32 bits"
    raise fault(env_id, f"returned {what} with {flaw} in it", FloatingPointError)


def check_integers(env_id: str, what: str, batch: np.ndarray) -> None:
    limits = np.iinfo(np.uint32 if batch.dtype.kind == "u" else np.int32)
    if batch.min() < limits.min or batch.max() > limits.max:
        raise fault(env_id, f"returned {what} with a number that is too large for 32 bits in it")
