"""What XLA must be told before it starts. The user's own settings take precedence."""

import importlib.metadata
import os


def apply() -> None:
    # JAX would otherwise take 75% of a GPU, and a second run could not start.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    # JAX 0.10, the last for Python 3.11, gives CPU convolutions to a kernel library that is slow
    # at them. Leave it the matrix products. Only there: XLA aborts on a flag that it lacks.
    installed = importlib.metadata.distributions(name="jax")
    if any(jax.version.startswith("0.10.") for jax in installed):
        own = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_cpu_experimental_ynn_fusion_type=individual_dot {own}"
