"""The plan of a run's memory and disk, and smaller settings for a run that does not fit."""

import copy
import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from rich import box
from rich.filesize import decimal
from rich.table import Column, Table

from frugalrl.compute import devices, machine
from frugalrl.envs import Envs, screens
from frugalrl.errors import UsageError, warn
from frugalrl.flags import RunArgs, flag, spelled
from frugalrl.storage import folder

LowerUpdate = Callable[[Any, Envs], jax.stages.Lowered]  # the state is its first traced argument
MakeReplay = Callable[[Any, Envs], Any]

_LIBRARY_BYTES = 250e6  # compilers, evaluation environments and logs, beyond what is loaded already
_TRIAL_STEPS, _TRIAL_SECONDS, _TRIAL_BYTES = 480, 2, 50e6
_SMALL_FRAME = (84, 84)


class Item(NamedTuple):
    place: str  # RAM, device or disk
    name: str
    size: float
    cause: str = ""  # replay, batch or network: which flags shrink it


newest_plan: list[Item] = []  # where a sweep finds the needs of a dry run
is_for_a_cluster = False  # set in those dry runs, if this machine will not train them


class Planner:
    def __init__(
        self, run_dir: Path, lower_update: LowerUpdate, make_replay: MakeReplay | None
    ) -> None:
        self._lower_update, self._make_replay = lower_update, make_replay
        self._trials: dict[tuple[int, ...], Any] = {}  # by observation shape
        ram, ram_limit = machine.free_memory()
        saved = (run_dir / folder.CHECKPOINTS).rglob("*")
        disk = machine.free_disk(run_dir) + sum(p.stat().st_size for p in saved if p.is_file())
        self._room = {"RAM": (ram, ram_limit), "disk": (disk, "free disk")}
        if (device := devices.free_device_memory()) is not None:
            self._room["device"] = (device, jax.devices()[0].device_kind)
        if is_for_a_cluster:  # each run makes its own plan on its node
            self._room = dict.fromkeys(("RAM", "disk"), (10**15, "any cluster"))

    def plan(self, args: RunArgs, envs: Envs) -> list[Item]:
        items = [Item("RAM", "libraries", _LIBRARY_BYTES)]
        if self._make_replay:
            count = min(vars(args)["buffer_size"], args.total_timesteps)
            ram, disk = self._trial(self._make_replay, args, envs).forecast(count)
            name = f"replay of {count:,} at {disk / count:,.0f} bytes each"
            items += [Item("RAM", "replay", ram, "replay"), Item("disk", name, disk, "replay")]
            if self._shortage(items):  # too large even to be built empty
                args = _with(args, buffer_size=1)

        lowered = self._lower_update(args, envs)
        (state, *inputs), _ = lowered.args_info
        fields = dataclasses.fields(state) if dataclasses.is_dataclass(state) else ()
        names = [field.name for field in fields if field.metadata.get("pytree_node", True)]
        parts = {name: getattr(state, name) for name in names} or {"state": state}
        state_bytes, batch_bytes = _bytes(state), _bytes(inputs)
        device = "device" if "device" in self._room else "RAM"
        items += [Item(device, name, _bytes(part), "network") for name, part in parts.items()]
        saves = args.keep_checkpoints + 1  # the oldest goes only when the newest is whole
        steps = vars(args).get("train_frequency", envs.num_envs)  # between updates
        waiting = 2 * max(1, envs.num_envs // (steps * vars(args).get("updates_per_call", 1)))
        items += [
            Item(device, "batch", batch_bytes, "batch"),
            Item("RAM", "batches on their way", waiting * batch_bytes, "batch"),
            Item("RAM", "the state's copy in a save", state_bytes, "network"),
            Item("disk", f"{saves} checkpoints and models", 1.25 * saves * state_bytes, "network"),
        ]
        if not self._shortage(items):  # compiling for a GPU tries kernels on real buffers
            work = getattr(lowered.compile().memory_analysis(), "temp_size_in_bytes", 0)
            cause = "batch" if work > state_bytes else "network"
            # A restart holds a second state for a moment, before the first update.
            items.append(Item(device, "gradients and activations", max(work, state_bytes), cause))
            if workers := vars(args).get("num_workers"):  # each has weights and a gradient too
                each = 3 * state_bytes + work + batch_bytes
                items.append(Item(device, "the workers' copies", workers * each, cause))
        return items

    def table(self, items: list[Item]) -> Table:
        table = Table("Memory plan", Column("Needs", justify="right"), "Has", box=box.SIMPLE_HEAD)
        for place, (room, limit) in self._room.items():
            table.add_row(place, _size(total(items, place)), f"{_size(room)} ({limit})")
            for item in items:
                if item.place == place and item.size:
                    table.add_row(f"  {item.name}", _size(item.size))
        return table

    def refuse_unless_it_fits(self, args: RunArgs, envs: Envs, items: list[Item]) -> None:
        if not (place := self._shortage(items)):
            return
        room, limit = self._room[place]
        largest = max((item for item in items if item.place == place), key=lambda item: item.size)
        choices = [self._shrink(args, envs, items, {})]
        if _has_large_frames(args, envs) and "frame_size" not in (choices[0] or {}):
            choices.append(self._shrink(args, envs, items, {"frame_size": _SMALL_FRAME}))
        typed = [
            " ".join(f"{flag(name)} {spelled(value)}" for name, value in changes.items())
            for changes in choices
            if changes
        ]
        raise UsageError(
            f"this run needs {_size(total(items, place))} of {place}"
            f"{' memory' * (place == 'device')}, but there is {_size(room)} ({limit}). "
            f"The largest part is {largest.name}: {_size(largest.size)}.\n"
            + (
                "\n".join(f"It would fit with {flags}" for flags in typed)
                or "No flag makes it fit."
            )
        )

    def warn_of_older_saves(self, args: RunArgs, items: list[Item]) -> str | None:
        """Older checkpoints need frames that are overwritten since. How many depends on speed."""
        replay = sum(i.size for i in items if (i.place, i.cause) == ("disk", "replay"))
        wraps = args.total_timesteps / vars(args).get("buffer_size", args.total_timesteps) - 1
        most = total(items, "disk") + replay * min(max(wraps, 0), args.keep_checkpoints)
        if most <= self._room["disk"][0]:
            return None
        return (
            f"with the replays of older checkpoints, this run may need up to {_size(most)} of "
            "disk, which is more than is free. A smaller --keep-checkpoints or "
            "--checkpoint-seconds needs less."
        )

    def _shortage(self, items: list[Item]) -> str | None:
        return next((p for p, (room, _) in self._room.items() if total(items, p) > room), None)

    def _shrink(
        self, args: RunArgs, envs: Envs, items: list[Item], changes: dict[str, Any]
    ) -> dict[str, Any] | None:
        """Cut the largest cause until a new plan fits."""
        for _ in range(8):
            smaller, sized = _with(args, **changes), envs
            if "frame_size" in changes:
                with envs.remake(envs.num_envs, 0, frame_size=changes["frame_size"]) as sized:
                    items = self.plan(smaller, sized)
            elif changes:
                items = self.plan(smaller, envs)
            if not (place := self._shortage(items)):
                return changes
            shares = {
                cause: sum(i.size for i in items if (i.place, i.cause) == (place, cause))
                for cause in ("replay", "batch", "network")
            }
            cause = max(shares, key=shares.__getitem__)
            left = self._room[place][0] - total(items, place) + shares[cause]
            factor = 0.7 * (left if left > 0 else self._room[place][0] / 4) / shares[cause]
            cut = _cut(smaller, sized, cause, min(factor, 0.7))
            if all(vars(smaller)[name] == value for name, value in cut.items()):
                return None
            changes = changes | cut
        return None

    def _trial(self, make_replay: MakeReplay, args: RunArgs, envs: Envs) -> Any:
        """A replay with a little random play, on an environment apart from training's."""
        shape = envs.obs.shape[1:]
        if shape not in self._trials:
            replay = self._trials[shape] = make_replay(_with(args, buffer_size=_TRIAL_STEPS), envs)
            try:
                _play_at_random(
                    envs, replay, _TRIAL_STEPS if len(shape) > 1 else _TRIAL_STEPS // 10
                )
            except Exception as error:  # a real game, say, may allow only one instance
                warn(f"the replay's size is a guess, as a second environment failed: {error!r}")
        return self._trials[shape]


def _play_at_random(like: Envs, replay: Any, steps: int) -> None:
    with like.remake(1, 0) as envs:
        space, deadline = copy.deepcopy(envs.action_space), time.monotonic() + _TRIAL_SECONDS
        space.seed(0)
        while len(replay) < steps and replay.nbytes < _TRIAL_BYTES and time.monotonic() < deadline:
            replay.add(*envs.step([space.sample() - getattr(space, "start", 0)])[:6])


def _cut(args: RunArgs, envs: Envs, cause: str, factor: float) -> dict[str, Any]:
    """Flags under which `cause` takes about `factor` times as much."""
    settings = vars(args)
    if cause == "replay":
        return {"buffer_size": _round(factor * min(settings["buffer_size"], args.total_timesteps))}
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
    name = "mlp_sizes" if envs.obs.ndim == 2 and "mlp_sizes" in settings else "hidden_sizes"
    if sizes := settings.get(name):
        factor **= 1 if len(sizes) == 1 else 0.5  # a layer's weights grow with both of its ends
        return {name: tuple(_round(factor * size) for size in sizes)}
    return {}


def _has_large_frames(args: RunArgs, envs: Envs) -> bool:
    shape = envs.obs.shape[1 + envs.stacked :]
    if "frame_size" not in vars(args) or not screens.is_picture(shape):
        return False
    return math.prod(screens.height_and_width(shape)) > math.prod(_SMALL_FRAME)


def _with(args: RunArgs, **changes: Any) -> RunArgs:
    return dataclasses.replace(args, **changes)


def _round(number: float) -> int:
    """Down to two digits, and at least 1."""
    whole = max(int(number), 1)
    return whole - whole % 10 ** max(len(str(whole)) - 2, 0)


def total(items: list[Item], place: str) -> float:
    return sum(item.size for item in items if item.place == place)


def _bytes(tree: Any) -> float:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def _size(size: float) -> str:
    return decimal(max(round(size), 0))
