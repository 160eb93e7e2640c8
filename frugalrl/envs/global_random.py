"""Gives each environment its own `random` and `np.random`, which users' environments draw from.

An environment's course then depends on its seed alone: not on those that share its process, on
an evaluation, or on what the script draws.
"""

import ctypes
import random
import sys
from typing import Any

import numpy as np
from numpy.random.mtrand import get_bit_generator, set_bit_generator

_SHARED: Any = vars(random)["_inst"]  # the generator behind the module's functions
_STATE_BYTES = 625 * 4  # the Mersenne Twister's 624 words, and its place among them


def _memory_of(generator: random.Random) -> memoryview | None:
    """Its state, where it lies. None if this Python keeps it in another form."""
    if sys.implementation.name != "cpython":
        return None
    if random.Random.__mro__[1].__basicsize__ < object.__basicsize__ + _STATE_BYTES:
        return None
    memory = (ctypes.c_char * _STATE_BYTES).from_address(id(generator) + object.__basicsize__)
    *words, place = generator.getstate()[1]
    is_as_known = bytes(memory) == np.array([place, *words], np.uint32).tobytes()
    return memoryview(memory).cast("B") if is_as_known else None


# `getstate` and `setstate` convert 625 numbers, which would take longer than many a step.
_SHARED_MEMORY = _memory_of(_SHARED)


class GlobalRandom:
    """Inside this block the global generators are this environment's, and after it as before."""

    def __init__(self, seed: int) -> None:
        self.seed(seed)

    def seed(self, seed: int) -> None:
        # The kind of generator that `np.random.seed` needs.
        self.__setstate__((np.random.MT19937(seed), random.Random(seed)))

    def __getstate__(self) -> tuple[np.random.BitGenerator, random.Random]:
        return self._numpy, self._python

    def __setstate__(self, generators: tuple[np.random.BitGenerator, random.Random]) -> None:
        self._numpy, self._python = generators
        self._memory = _memory_of(self._python)

    def __enter__(self) -> None:
        self._swap()

    def __exit__(self, *_: object) -> None:
        self._swap()

    def _swap(self) -> None:
        outer = get_bit_generator()
        set_bit_generator(self._numpy)
        self._numpy = outer

        own: Any = self._python
        if _SHARED_MEMORY is None or self._memory is None:
            state = _SHARED.getstate()
            _SHARED.setstate(own.getstate())
            own.setstate(state)
        else:
            words = bytes(_SHARED_MEMORY)
            _SHARED_MEMORY[:] = self._memory
            self._memory[:] = words
            _SHARED.gauss_next, own.gauss_next = own.gauss_next, _SHARED.gauss_next
