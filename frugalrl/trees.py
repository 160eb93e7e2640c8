"""Pytrees of arrays as .npz files, and their hashes. Loading runs no code."""

import hashlib
import zipfile
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np

from frugalrl.errors import UsageError
from frugalrl.folder import replacing

TreeT = TypeVar("TreeT")


def save(path: Path, tree: Any) -> None:
    arrays: dict[str, Any] = _named_arrays(tree)
    with replacing(path) as partial:
        np.savez(partial, **arrays)


def load(path: Path, template: TreeT) -> TreeT:
    """The saved tree, which must have the template's names and shapes."""
    try:
        with path.open("rb") as handle:
            saved = dict(np.load(handle))
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read the model {path}: {error}") from error
    expected = _named_arrays(template)
    for name in sorted(saved.keys() | expected.keys()):
        found, wanted = (
            side[name].shape if name in side else "absent" for side in (saved, expected)
        )
        if found != wanted:
            raise UsageError(
                f"{path} does not fit this network: {name} is {found} there and {wanted} here. "
                "Use the copy of the script in the run's folder, with the run's own flags."
            )
    # np.savez keeps the bits of a bfloat16 array but not its type.
    leaves = [
        saved[name].view(like.dtype) if saved[name].dtype.kind == "V" else saved[name]
        for name, like in expected.items()
    ]
    return jax.device_put(jax.tree.unflatten(jax.tree.structure(template), leaves))


def digest(tree: Any) -> str:
    hashed = hashlib.sha256()
    for name, array in _named_arrays(tree).items():
        hashed.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return hashed.hexdigest()


def _named_arrays(tree: Any) -> dict[str, np.ndarray]:
    arrays = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
            leaf.dtype, jax.dtypes.prng_key
        )
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        arrays[name] = np.array(jax.random.key_data(leaf) if is_key else leaf)
    return arrays
