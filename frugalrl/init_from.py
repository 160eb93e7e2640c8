"""--init-from: a new state with the weights and normalisers of another run, where they fit."""

import re
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from frugalrl import config, files, model_file, serialize
from frugalrl.checkpoint import OBJECTS, STATE, Checkpoints
from frugalrl.errors import UsageError
from frugalrl.run_dir import locate_model

Arrays = dict[str, np.ndarray]
_MODEL = "model/"
# These belong to the new run or to its task, as do all counters and random keys.
_NEVER = re.compile(r"(.*/)?(\w*opt_state|bounds|running_returns|history)(/.*)?")


class Start(NamedTuple):
    state: Any
    report: str
    statistics: Arrays  # of the environment's wrappers


def init_from(source: str, state: Any) -> Start:
    path, saved = _read(source)
    new = {
        name: array
        for name, array in serialize.named_arrays(state)
        if jnp.issubdtype(array.dtype, jnp.floating) and array.size and not _NEVER.fullmatch(name)
    }
    is_model = path.name != STATE
    holder = path if is_model else path.with_name(f"{OBJECTS}.npz")
    statistics = model_file.notes_of(holder).statistics if holder.exists() else {}
    if is_model:
        saved = {_MODEL + name: array for name, array in saved.items()}
        twins = _twins(new)
        saved |= {name: saved[twin] for name, twin in twins.items() if twin in saved}
        new = {name: new[name] for name in new if name.startswith(_MODEL) or name in twins}

    misfits = {
        name: f"{saved[name].shape} there, {array.shape} here" if name in saved else "absent there"
        for name, array in new.items()
        if name not in saved or saved[name].shape != array.shape
    }
    partners = {name: _misfit_partner(name, new[name], list(misfits)) for name in new}
    left_out = {name: f"goes with {other}" for name, other in partners.items() if other} | misfits
    taken = {name: saved[name] for name in new if name not in left_out}
    lines = "".join(f"\n  {name}: {why}" for name, why in sorted(left_out.items()))
    # A layer norm or a normaliser may fit by chance, and is of no use without the weights.
    if not any(array.ndim > 1 and len(array) > 1 for array in taken.values()):
        raise UsageError(f"--init-from {source}: none of its weights fit this network.{lines}")

    report = f"Starting from {len(taken)} of {len(new)} arrays of {path}."
    report += " It holds a model only, so critics outside the model start anew." * is_model
    report += f" These did not fit, and start anew:{lines}" if lines else ""
    return Start(serialize.with_arrays(state, taken), report, statistics)


def _read(source: str) -> tuple[Path, Arrays]:
    """A model file if it names one, and else the newest whole checkpoint, for its critics."""
    run_dir, path = locate_model(source)
    if run_dir == Path(source).expanduser():
        config.read(run_dir, "--init-from")
        for checkpoint in Checkpoints(run_dir / files.CHECKPOINTS).kept():
            with suppress(OSError, ValueError, zipfile.BadZipFile):
                checkpoint.manifest()  # which refuses a newer format
                return checkpoint.path / STATE, serialize.read_arrays(checkpoint.path / STATE)
    try:
        return path, serialize.read_arrays(path)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"--init-from {source}: cannot read {path}: {error}") from error


def _twins(new: Arrays) -> dict[str, str]:
    """For each array of a field that begins as a copy of the model's weights, its original."""
    twins: dict[str, str] = {}
    for field in {name.partition("/")[0] for name in new}:
        names = [name for name in new if name.startswith(f"{field}/")]
        found = {name: f"{_MODEL}params{name.removeprefix(field)}" for name in names}
        if all(twin in new and np.array_equal(new[x], new[twin]) for x, twin in found.items()):
            twins |= found
    return twins


def _misfit_partner(name: str, array: np.ndarray, misfits: list[str]) -> str | None:
    """A bias goes with its kernel, and a normaliser's count with its means."""
    parent = name[: name.rfind("/") + 1]
    for misfit in misfits:
        is_sibling = "/" not in misfit.removeprefix(parent)
        if misfit.startswith(parent) and (is_sibling or array.ndim == 0):
            return misfit
    return None
