"""Pytrees of arrays as .npz files, and their hashes. Loading runs no code."""

import copy
import hashlib
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from frugalrl.errors import UsageError
from frugalrl.storage.files import replacing
from frugalrl.storage.models import STATISTICS

TreeT = TypeVar("TreeT")
Shapes = dict[str, tuple[int, ...]]


def save(path: Path, tree: Any) -> None:
    arrays: dict[str, Any] = dict(named_arrays(tree))
    with replacing(path) as partial:
        np.savez(partial, **arrays)


def read(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as handle, np.lib.npyio.NpzFile(handle) as archive:
        return dict(archive)


def load(path: Path, template: TreeT) -> TreeT:
    """The saved tree, which must have the template's names and shapes.

    An array with no rows in the template is one that grows, and may have any number.
    """
    try:
        saved = {name: x for name, x in read(path).items() if not name.startswith(STATISTICS)}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read the model {path}: {error}") from error
    if misfit := first_misfit(
        {name: array.shape for name, array in saved.items()}, shapes(template)
    ):
        name, found, wanted = misfit
        raise UsageError(
            f"{path} does not fit this network: {name} is {found} there and {wanted} here. "
            "Use the copy of the script in the run's folder, with the run's own flags."
        )
    return jax.tree.map_with_path(lambda at, leaf: like(leaf, saved.pop(_name(at))), template)


def with_arrays(tree: TreeT, arrays: dict[str, np.ndarray]) -> TreeT:
    """With these in the place of the leaves of their names, each of its leaf's type."""

    def chosen(path: Any, leaf: Any) -> Any:
        if (saved := arrays.get(_name(path))) is None:
            return leaf
        return like(
            leaf, saved if saved.dtype.kind == "V" else saved.astype(np.asarray(leaf).dtype)
        )

    return jax.tree.map_with_path(chosen, tree)


def shapes(tree: Any) -> Shapes:
    return {
        _name(path): jax.random.key_data(leaf).shape if is_key(leaf) else np.shape(leaf)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def first_misfit(found: Shapes, wanted: Shapes) -> tuple[str, Any, Any] | None:
    """A name whose array could not be loaded, with the two shapes."""
    for name in sorted(found.keys() | wanted.keys()):
        has, needs = found.get(name, "absent"), wanted.get(name, "absent")
        has_grown = needs[:1] == (0,) and len(has) == len(needs) and has[1:] == needs[1:]
        if has != needs and not has_grown:
            return name, has, needs
    return None


def digest(tree: Any) -> str:
    hashed = hashlib.sha256()
    for name, array in named_arrays(tree):
        hashed.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
    return hashed.hexdigest()


def not_finite(tree: Any) -> set[str]:
    """The names of the leaves that hold a NaN or an infinity."""
    return {
        name
        for name, array in named_arrays(tree)
        if jnp.issubdtype(array.dtype, jnp.inexact) and not np.isfinite(array).all()
    }


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def named_arrays(tree: Any) -> Iterator[tuple[str, np.ndarray]]:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, np.random.Generator):
            leaf = json.dumps(leaf.bit_generator.state, default=np.ndarray.tolist)
        array = np.array(jax.random.key_data(leaf) if is_key(leaf) else leaf)
        if array.dtype == object:
            raise TypeError(f"cannot save {_name(path)}: a {type(leaf).__name__} is no array")
        yield _name(path), array


def like(leaf: Any, saved: np.ndarray) -> Any:
    """The saved value as the kind of thing that `leaf` is, so that a float64 stays on the host."""
    if isinstance(leaf, np.random.Generator):
        leaf = copy.deepcopy(leaf)
        leaf.bit_generator.state = json.loads(saved.item())
        return leaf
    if is_key(leaf):
        return jax.random.wrap_key_data(jnp.array(saved), impl=jax.random.key_impl(leaf))
    if saved.dtype.kind == "V":  # np.savez keeps the bits of a bfloat16 array but not its type
        saved = saved.view(leaf.dtype)
    if isinstance(leaf, jax.Array):
        return jnp.array(saved)
    if isinstance(leaf, np.ndarray):
        return saved
    return saved[()] if isinstance(leaf, np.generic) else saved.item()
