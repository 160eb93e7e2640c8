"""Which device JAX computes on, and the memory of the accelerators that it has found."""

import ctypes
import math
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax

from frugalrl.errors import UsageError, warn

DEVICE_FILES = Path("/dev")
CUDA_DRIVER = "libcuda.so.1"


def choose(wish: str) -> None:
    """Call it before anything computes."""
    if wish == "cpu":
        jax.config.update("jax_platforms", "cpu")
        if jax.default_backend() != "cpu":
            raise UsageError(
                "--device cpu comes too late, as the script makes a JAX array when it is imported. "
                "Set JAX_PLATFORMS=cpu instead."
            )
    elif wish == "gpu" and jax.default_backend() != "gpu":
        raise UsageError(f"--device gpu: {_hidden_by() or _why_no_gpu()}")
    elif jax.default_backend() == "cpu" and has_card() and not _hidden_by():
        warn(f"this run is on the CPU, though there is an NVIDIA card: {_why_no_gpu()}")


def has_card() -> bool:
    if any(DEVICE_FILES.glob("nvidia[0-9]*")):
        return True
    # WSL2 shows any maker's card as /dev/dxg, but only NVIDIA's Windows driver brings libcuda.
    return (DEVICE_FILES / "dxg").exists() and _has_cuda_driver()


def _has_cuda_driver() -> bool:
    try:
        ctypes.CDLL(CUDA_DRIVER)
    except OSError:
        return False
    return True


def _hidden_by() -> str | None:
    platforms, visible = jax.config.values["jax_platforms"], os.environ.get("CUDA_VISIBLE_DEVICES")
    if platforms and not platforms.startswith(("cuda", "gpu", "rocm")):
        return f"JAX_PLATFORMS is {platforms}"
    return f"CUDA_VISIBLE_DEVICES={visible} hides every card" if visible in ("", "-1") else None


def _why_no_gpu() -> str:
    if not has_card():
        return (
            "this machine shows no NVIDIA card. A container needs --gpus, a job --gres=gpu, "
            "and WSL2 NVIDIA's driver for Windows"
        )
    if not find_spec("jax_plugins"):
        return 'JAX is installed without CUDA. Run pip install -e ".[cuda]"'
    try:
        return f"JAX prefers {jax.default_backend()} to {jax.devices('cuda')[0]}"
    except RuntimeError as error:
        return f"JAX could not start it. {error}"


def free_device_memory(device: Any = None) -> int | None:
    """What JAX may still allocate on an accelerator; None on a CPU."""
    device = device or jax.devices()[0]
    stats = device.memory_stats() or {}
    if device.platform == "cpu" or "bytes_limit" not in stats:
        return None
    in_reserve = stats.get("pool_bytes", stats["bytes_in_use"]) - stats["bytes_in_use"]
    # JAX's limit is a share of the card's total, whatever other processes hold.
    on_card = _free_on_card(device.local_hardware_id or 0) + in_reserve
    return int(min(stats["bytes_limit"] - stats["bytes_in_use"], on_card))


def _free_on_card(number: int) -> float:
    """Infinite where NVIDIA's driver does not say, as for a slice of a card."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    name = visible.split(",")[number].strip() if visible else number
    query = ["--query-gpu=memory.free", "--format=csv,noheader,nounits", f"--id={name}"]
    try:
        answer = subprocess.run(["nvidia-smi", *query], capture_output=True, timeout=30, check=True)
        return float(answer.stdout) * 2**20
    except (OSError, ValueError, subprocess.SubprocessError):
        return math.inf


def free_memory_of_gpus() -> dict[str, int]:
    """By the names that choose them in CUDA_VISIBLE_DEVICES."""
    gpus = [device for device in jax.devices() if device.platform == "gpu"]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else map(str, range(len(gpus)))
    return {n.strip(): free_device_memory(gpu) or 0 for n, gpu in zip(names, gpus, strict=False)}
