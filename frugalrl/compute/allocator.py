"""Keeps glibc from giving an update's temporary arrays back to the system after each call.

Each page of them would otherwise fault, and be cleared, in every update.
"""

import ctypes
import os
import platform

from frugalrl.compute import machine

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -2, -3, -8  # from malloc.h
_LARGEST_KEPT = 256 * 2**20
_LEAST_FREE = 3e9  # below this, what is kept may be what a run lacks


def keep_freed_memory() -> None:
    """Call it before threads start. The user's own settings take precedence."""
    is_set = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if is_set or platform.libc_ver()[0] != "glibc" or machine.free_memory()[0] < _LEAST_FREE:
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Older versions refuse so high a threshold, and take 32 MB at most.
    if mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT) or mallopt(_M_MMAP_THRESHOLD, 32 * 2**20):
        mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_KEPT)
        mallopt(_M_ARENA_MAX, 1)  # the other arenas hold no array over 64 MB
        mallopt(_M_TOP_PAD, 64 * 2**20)  # or those that are there already drop their empty heaps
