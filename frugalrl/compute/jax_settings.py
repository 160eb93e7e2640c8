"""How JAX compiles and uses a device. The user's own settings take precedence."""

import glob
import os
import re
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import platformdirs

_CACHE_FAULT = r"Error (?:reading|writing) persistent compilation cache entry for '([^']+)'"


def keep_compilations() -> None:
    """On disk, so that restarts and the runs of a sweep start sooner."""
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # most take under 1 s
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with suppress(OSError):  # a job's home may be read-only, and JAX would warn at each compile
            folder = platformdirs.user_cache_dir("frugalrl", ensure_exists=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", folder)
    _heal_cache_on_warnings()


def _heal_cache_on_warnings() -> None:
    """JAX warns of an entry that a full disk has cut short, but never replaces it."""
    show = warnings.showwarning

    def heal_or_show(message: Any, *details: Any, **options: Any) -> None:
        entries: list[Path] = []
        if fault := re.match(_CACHE_FAULT, str(message)):
            folder = Path(jax.config.values["jax_compilation_cache_dir"])
            entries = list(folder.glob(f"{glob.escape(fault[1])}-*"))  # it names only the function
        if entries and os.access(folder, os.W_OK):
            for entry in entries:
                entry.unlink(missing_ok=True)
        else:
            show(message, *details, **options)

    warnings.filterwarnings("always", _CACHE_FAULT)
    warnings.showwarning = heal_or_show


def quick_compilation() -> dict[str, Any]:
    """Options for a function that runs once.

    At full optimisation, a network's random initialisation takes four times as long to compile.
    """
    level = "xla_backend_optimization_level"
    return {} if level in os.environ.get("XLA_FLAGS", "") else {level: 1}


def compute_in_calling_thread() -> None:
    """On a CPU this saves a hand-over for each call, where each result is needed at once."""
    jax.config.update("jax_cpu_enable_async_dispatch", False)
