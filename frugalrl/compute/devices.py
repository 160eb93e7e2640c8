"""The memory of the accelerators that JAX has found."""

import os
from typing import Any

import jax


def free_device_memory(device: Any = None) -> int | None:
    """What JAX may still allocate on an accelerator; None on a CPU."""
    device = device or jax.devices()[0]
    stats = device.memory_stats() or {}
    if device.platform == "cpu" or "bytes_limit" not in stats:
        return None
    return stats["bytes_limit"] - stats["bytes_in_use"]


def free_memory_of_gpus() -> dict[str, int]:
    """By the names that choose them in CUDA_VISIBLE_DEVICES."""
    gpus = [device for device in jax.devices() if device.platform == "gpu"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else map(str, range(len(gpus)))
    return {n.strip(): free_device_memory(gpu) or 0 for n, gpu in zip(names, gpus, strict=False)}
