"""Smaller settings for a run that does not fit.

These are guesses from the usual names of flags. Only one that a second plan confirms is offered.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax

from frugalrl.compute.memory import Item, Room, total
from frugalrl.envs import Envs, screens
from frugalrl.flags import RunArgs, flag, spelled

Replan = Callable[[Any], tuple[list[Item], Envs]]  # for other flags; the environments are closed

_SMALL_FRAME = (84, 84)


def advice(args: RunArgs, envs: Envs, items: list[Item], room: Room, replan: Replan) -> str:
    choices = [_shrink(args, envs, items, room, replan, {})]
    if _has_large_frames(args, envs) and "frame_size" not in (choices[0] or {}):
        choices.append(_shrink(args, envs, items, room, replan, {"frame_size": _SMALL_FRAME}))
    typed = [
        " ".join(f"{flag(name)} {spelled(value)}" for name, value in changes.items())
        for changes in choices
        if changes
    ]
    found = "\n".join(f"It would fit with {flags}" for flags in typed)
    return found or "Lower the flags that set the size of that part."


def advice_under_way(
    args: RunArgs, envs: Envs, items: list[Item], room: Room, replan: Replan
) -> str:
    """For a run with a checkpoint, which cannot change what it learns."""
    if not room.shortage(replan(dataclasses.replace(args, keep_checkpoints=1))[0]):
        return "It would fit with --keep-checkpoints 1"
    anew = advice(args, envs, items, room, replan)
    return (
        "This run has begun, so it keeps its sizes. Free that much here, or copy its folder to a "
        "larger machine and repeat the command there.\n"
        + anew.replace("It would fit", "A new run, in another --run-dir, would fit")
    )


def _shrink(
    args: RunArgs,
    envs: Envs,
    items: list[Item],
    room: Room,
    replan: Replan,
    changes: dict[str, Any],
) -> dict[str, Any] | None:
    """Cut the largest cause until a new plan fits."""
    for _ in range(8):
        smaller = dataclasses.replace(args, **changes)
        if changes:
            items, envs = replan(smaller)
        if not (place := room.shortage(items)):
            return changes
        shares = {cause: total(items, place, cause) for cause in ("replay", "batch", "network")}
        cause = max(shares, key=shares.__getitem__)
        left = room.free(place) - total(items, place) + shares[cause]
        factor = 0.7 * (left if left > 0 else room.free(place) / 4) / shares[cause]
        cut = _cut(smaller, envs, cause, min(factor, 0.7))
        if all(vars(smaller)[name] == value for name, value in cut.items()):
            return None
        changes = changes | cut
    return None


def _cut(args: RunArgs, envs: Envs, cause: str, factor: float) -> dict[str, Any]:
    """Flags under which `cause` takes about `factor` times as much."""
    settings = vars(args)
    if cause == "replay":
        size = settings.get("buffer_size")
        return {"buffer_size": _round(factor * min(size, args.total_timesteps))} if size else {}
    if cause == "batch":
        name = "num_steps" if settings.get("num_steps") else "batch_size"
        if not (size := settings.get(name)):
            return {}
        # The other sizes still have to divide it.
        unit = math.lcm(*(settings.get(n) or 1 for n in ("minibatch_size", "num_minibatches")))
        unit = math.lcm(unit, envs.num_envs) if "num_steps" in settings else unit
        return {name: unit * _round(factor * size / unit)}
    if _has_large_frames(args, envs):
        return {"frame_size": _SMALL_FRAME}
    name = "hidden_sizes" if _pictures(envs) or "mlp_sizes" not in settings else "mlp_sizes"
    if sizes := settings.get(name):
        factor **= 1 if len(sizes) == 1 else 0.5  # a layer's weights grow with both of its ends
        return {name: tuple(_round(factor * size) for size in sizes)}
    return {}


def _pictures(envs: Envs) -> list[tuple[int, ...]]:
    """The shape of one frame of each."""
    shapes = [spec.shape[spec.stacked :] for spec in jax.tree.leaves(envs.describe().obs)]
    return [shape for shape in shapes if screens.is_picture(shape)]


def _has_large_frames(args: RunArgs, envs: Envs) -> bool:
    sizes = [math.prod(screens.height_and_width(shape)) for shape in _pictures(envs)]
    return "frame_size" in vars(args) and max(sizes, default=0) > math.prod(_SMALL_FRAME)


def _round(number: float) -> int:
    """Down to two digits, and at least 1."""
    whole = max(int(number), 1)
    return whole - whole % 10 ** max(len(str(whole)) - 2, 0)
