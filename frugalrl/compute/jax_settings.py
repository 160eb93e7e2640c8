"""How JAX compiles and uses a device. The user's own settings take precedence."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import jax
import numpy as np
import platformdirs

ResultT = TypeVar("ResultT")


def keep_compilations() -> None:
    """On disk, so that restarts and the runs of a sweep start sooner."""
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # most take under 1 s
    if jax.config.values["jax_compilation_cache_dir"] is None:
        with suppress(OSError):  # a job's home may be read-only, and JAX would warn at each compile
            folder = platformdirs.user_cache_dir("frugalrl", ensure_exists=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", folder)


def call_once(function: Callable[..., ResultT], *arguments: Any) -> ResultT:
    """Jit a function for one call: the arguments that are not arrays are static.

    At full optimisation, a network's random initialisation takes four times as long to compile.
    """
    fixed = [i for i, x in enumerate(arguments) if not isinstance(x, np.ndarray | jax.Array)]
    level = "xla_backend_optimization_level"
    options = {} if level in os.environ.get("XLA_FLAGS", "") else {level: 1}
    return jax.jit(function, static_argnums=fixed, compiler_options=options)(*arguments)
