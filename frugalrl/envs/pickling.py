"""The user's environment as a file, from which it goes on as the object that it was."""

import copyreg
import mmap
import pickle
from typing import IO, Any

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle

from frugalrl.envs.wrappers import layers

Credentials = dict[str, str]


def dump(env: gym.Env, extras: Any, file: IO[bytes], credentials: Credentials) -> None:
    pickler = _Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.classes = {type(layer) for layer in layers(env)}
    if credentials:  # or each number of a long list would cost a call
        pickler.persistent_id = lambda value: _without(credentials, value)
    pickler.dump((env, extras))


def load(file: IO[bytes], new: gym.Env, credentials: Credentials) -> tuple[gym.Env, Any]:
    """With the classes of `new`, and any attributes that an edit has given those since."""
    classes = {type(layer).__qualname__: type(layer) for layer in layers(new)}

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_ours = (module, name) == (__name__, _todays_class.__name__)
            return classes.__getitem__ if is_ours else super().find_class(module, name)

        def persistent_load(self, pieces: tuple[Any, str, list[Any]]) -> Any:
            kind, name, rest = pieces
            return _as(kind, credentials[name]).join(rest)

    env, extras = Unpickler(file).load()
    if list(map(type, layers(env))) != list(map(type, layers(new))):
        raise ValueError("it has other wrappers now")
    for saved, made in zip(layers(env), layers(new), strict=True):
        vars(saved).update(vars(made) | vars(saved))
    return env, extras


class _Pickler(cloudpickle.Pickler):
    classes: set[type]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value in self.classes:
            return _todays_class, (value.__qualname__,)
        if isinstance(value, EzPickle) and type(value).__getstate__ is EzPickle.__getstate__:
            # Its own pickle holds only the constructor's arguments, and would start anew.
            new = vars(copyreg)["__newobj__"]
            return new, (type(value),), vars(value), None, None, _set_attributes
        if type(value) in (np.ndarray, np.memmap) and value.size and not value.dtype.hasobject:
            return _reduced_array(value)
        return super().reducer_override(value)


def _reduced_array(array: Any) -> Any:
    """Pickle would make a view into a copy, and read a mapped data set whole."""
    base = array.base
    if isinstance(base, np.ndarray) and base.flags.forc:
        offset = array.ctypes.data - base.ctypes.data
        return np.ndarray, (array.shape, array.dtype, base, offset, array.strides)
    if isinstance(array, np.memmap) and isinstance(base, mmap.mmap) and array.mode == "r":
        order = "C" if array.flags.c_contiguous else "F"
        return np.memmap, (array.filename, array.dtype, "r", array.offset, array.shape, order)
    return NotImplemented


def _without(credentials: Credentials, value: Any) -> tuple[Any, str, list[Any]] | None:
    """Text that holds a credential, as the name of that and the pieces around it."""
    if (kind := type(value)) in (str, bytes):
        for name, secret in credentials.items():
            if _as(kind, secret) in value and value != name:
                return kind, name, value.split(_as(kind, secret))
    return None


def _as(kind: type, text: str) -> Any:
    return text.encode() if kind is bytes else text


def _todays_class(name: str) -> type:
    raise pickle.UnpicklingError(f"only a resume of its run can load this {name}")


def _set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    vars(owner).update(attributes)
