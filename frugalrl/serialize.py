"""States and a script's own objects as .npz files. Loading runs no code."""

import collections
import copy
import dataclasses
import functools
import hashlib
import inspect
import json
import random
import sys
import zipfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from frugalrl import migrate
from frugalrl.args import RunArgs
from frugalrl.errors import UsageError
from frugalrl.files import replacing
from frugalrl.model_file import STATISTICS

TreeT = TypeVar("TreeT")
Shapes = dict[str, tuple[int, ...]]


def save_tree(path: Path, tree: Any) -> None:
    arrays: dict[str, Any] = dict(named_arrays(tree))
    with replacing(path) as partial:
        np.savez(partial, **arrays)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with path.open("rb") as handle, np.lib.npyio.NpzFile(handle) as archive:
        return dict(archive)


def load_tree(path: Path, template: TreeT) -> TreeT:
    """The saved tree, which must have the template's names and shapes.

    An array with no rows in the template is one that grows, and may have any number.
    """
    try:
        saved = {
            name: x for name, x in read_arrays(path).items() if not name.startswith(STATISTICS)
        }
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


# A script's own object, such as its actor. The file has the arrays, and a JSON description of what
# is around them: for each value, its kind and its content. What cannot be described is refused.

_DESCRIPTION = ".description"
_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}

Node = list[Any]


class ObjectStore:
    """Saves all that an object, a list, a deque or a dict holds, and loads it in place."""

    def __init__(self, name: str, owner: Any) -> None:
        self._name, self._owner = name, owner
        first = _Writer(fixed=None)
        if first.describe(owner, name)[0] not in ("object", "list", "deque", "dict"):
            raise UsageError(
                f"{name} is a {type(owner).__name__}, which cannot be loaded in place. "
                "Make it a field of a dataclass."
            )
        self._fixed = first.fixed_found

    def check(self) -> None:
        _Writer(self._fixed).describe(self._owner, self._name)

    def save(self, path: Path) -> None:
        writer = _Writer(self._fixed)
        writer.arrays[_DESCRIPTION] = json.dumps(writer.describe(self._owner, self._name))
        with replacing(path) as partial:
            np.savez(partial, **writer.arrays)

    def load(self, path: Path) -> None:
        with np.load(path) as saved:
            if _DESCRIPTION in saved:
                _restore(json.loads(saved[_DESCRIPTION].item()), self._owner, saved)
            else:
                migrate.load_flat_object(self._name, self._owner, saved, like)


class _Writer:
    def __init__(self, fixed: set[str] | None) -> None:
        self.arrays: dict[str, Any] = {}
        self.fixed_found: set[str] = set()
        self._fixed_allowed = fixed  # a restart makes only those again that were there at first
        self._within: set[int] = set()

    def describe(self, value: Any, name: str) -> Node:
        if value is None or type(value) in (bool, int, float, str):
            return ["plain", value]
        if isinstance(value, np.generic) and value.dtype.kind in "biuf":
            return ["scalar", value.dtype.name, value.item()]
        if is_key(value):
            impl = str(jax.random.key_impl(value))
            return ["key", self._keep(jax.random.key_data(value)), impl]
        if isinstance(value, np.ndarray | jax.Array) and not value.dtype.hasobject:
            kind = "numpy" if isinstance(value, np.ndarray) else "jax"
            return [kind, self._keep(value), value.dtype.name]
        if type(value) is bytes:
            return ["bytes", value.hex()]
        if isinstance(value, np.random.Generator):
            return ["generator", json.dumps(value.bit_generator.state, default=np.ndarray.tolist)]
        if type(value) is random.Random:
            return ["random", self.describe(value.getstate(), name)]
        if _is_fixed(value) and (self._fixed_allowed is None or name in self._fixed_allowed):
            self.fixed_found.add(name)
            return ["fixed"]
        if id(value) in self._within:
            raise UsageError(f"{name} cannot be saved: it holds the object that holds it")
        self._within.add(id(value))
        node = self._describe_container(value, name)
        self._within.remove(id(value))
        return node

    def _describe_container(self, value: Any, name: str) -> Node:
        def items() -> list[Node]:
            return [self.describe(item, f"{name}[{i}]") for i, item in enumerate(value)]

        def fields(found: dict[str, Any]) -> dict[str, Node]:
            return {field: self.describe(x, f"{name}.{field}") for field, x in found.items()}

        kind = type(value)
        if kind in _SEQUENCES.values():
            return [kind.__name__, items()]
        if kind is deque:
            return ["deque", items(), value.maxlen]
        if isinstance(value, dict):
            pairs = [
                [self.describe(key, name), self.describe(item, f"{name}[{key!r}]")]
                for key, item in value.items()
            ]
            return ["dict", pairs, kind.__module__, kind.__qualname__]
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return ["namedtuple", fields(value._asdict()), kind.__module__, kind.__qualname__]
        if _is_plain_class(kind) and not _is_fixed(value):
            return ["object", fields(_attributes(value)), kind.__module__, kind.__qualname__]
        raise UsageError(
            f"{name} cannot be saved in a checkpoint: it is a {kind.__name__}. Arrays, numbers, "
            "text, generators of NumPy, and containers and objects of those can be. A function or "
            "a network must be there from the start."
        )

    def _keep(self, array: Any) -> str:
        self.arrays[name := str(len(self.arrays))] = np.asarray(array)
        return name


def _restore(node: Node, present: Any, arrays: Any) -> Any:
    """The saved value. What can change in place does, so that shared objects stay shared."""
    match node:
        case ["plain", value]:
            return value
        case ["fixed"]:
            return present
        case ["bytes", digits]:
            return bytes.fromhex(digits)
        case ["scalar", dtype, value]:
            return np.dtype(dtype).type(value)
        case ["key", name, impl]:
            return jax.random.wrap_key_data(jnp.array(arrays[name]), impl=impl)
        case ["numpy" | "jax" as kind, name, dtype]:
            array = arrays[name]
            if dtype == "bfloat16":  # np.savez keeps its bits but not its type
                array = array.view(jnp.bfloat16)
            return jnp.array(array) if kind == "jax" else array
        case ["generator", text]:
            state = json.loads(text)
            if not isinstance(present, np.random.Generator):
                kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
                present = np.random.Generator(kinds[state["bit_generator"]]())
            present.bit_generator.state = state
            return present
        case ["random", state]:
            present = present if type(present) is random.Random else random.Random()
            present.setstate(_restore(state, None, arrays))
            return present
    return _restore_container(node, present, arrays)


def _restore_container(node: Node, present: Any, arrays: Any) -> Any:
    kind, content, *more = node
    if kind in ("deque", *_SEQUENCES):
        before = dict(enumerate(present)) if isinstance(present, list | tuple | deque) else {}
        items = [_restore(item, before.get(i), arrays) for i, item in enumerate(content)]
        if kind in ("list", "deque") and type(present).__name__ == kind:
            present.clear()
            present.extend(items)
            return present
        return deque(items, *more) if kind == "deque" else _SEQUENCES[kind](items)

    module, qualname = more
    is_alike = type(present).__qualname__ == qualname
    found: Any = type(present) if is_alike else _loaded_class(module, qualname)
    if kind == "dict":
        present = present if is_alike else found() if issubclass(found, dict) else {}
        keys = [_restore(key, None, arrays) for key, _ in content]
        pairs = zip(keys, content, strict=True)
        values = [(key, _restore(item, present.get(key), arrays)) for key, (_, item) in pairs]
        present.clear()
        for key, value in values:
            present[key] = value
        return present

    fields = {
        name: _restore(x, getattr(present, name, None), arrays) for name, x in content.items()
    }
    if kind == "namedtuple":
        if getattr(found, "_fields", None) != tuple(fields):  # its class was made on the way
            return collections.namedtuple("Fields", fields)(**fields)
        return found(**fields)
    if not _is_plain_class(found):
        raise ValueError(f"it holds a {qualname}, which this script does not have")
    present = present if is_alike else found.__new__(found)
    for name, value in fields.items():
        object.__setattr__(present, name, value)  # a dataclass may be frozen
    return present


def _is_fixed(value: Any) -> bool:
    """Code and settings, which a restart makes again."""
    kinds = (type, functools.partial, jax.stages.Wrapped, nn.Module, RunArgs, np.dtype, np.ufunc)
    return inspect.isroutine(value) or isinstance(value, kinds)


def _is_plain_class(kind: Any) -> bool:
    """Whether an instance is no more than its attributes, and making one runs no code."""
    if kind is SimpleNamespace:
        return True
    has_attributes = dataclasses.is_dataclass(kind) or (
        kind.__dictoffset__ and not getattr(kind, "__slots__", None)
    )
    return bool(has_attributes) and kind.__new__ is object.__new__ and not hasattr(kind, "__del__")


def _attributes(value: Any) -> dict[str, Any]:
    declared = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {field.name: getattr(value, field.name) for field in declared} | getattr(
        value, "__dict__", {}
    )


def _loaded_class(module: str, qualname: str) -> Any:
    """Nothing is imported, so opening a run runs no code. A script may run under another name."""
    for name in (module, "__main__"):
        found = vars(sys.modules[name]).get(qualname) if name in sys.modules else None
        if isinstance(found, type):
            return found
    return object
