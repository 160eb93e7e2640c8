"""What a run needs of RAM, device memory and disk, against what the machine has."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import jax
from rich import box
from rich.filesize import decimal
from rich.table import Column, Table

from frugalrl.compute import devices, machine
from frugalrl.storage import folder


class Item(NamedTuple):
    place: str  # RAM, device or disk
    name: str
    size: float
    cause: str = ""  # replay, batch or network: which flags shrink it


newest_plan: list[Item] = []  # where a sweep finds the needs of a dry run
is_for_a_cluster = False  # set in those dry runs, if this machine will not train them


class Room:
    def __init__(self, run_dir: Path, ram_in_use: float = 0) -> None:
        """`ram_in_use` is taken already by what the plan lists."""
        saved = (run_dir / folder.CHECKPOINTS).rglob("*")
        disk = machine.free_disk(run_dir) + sum(p.stat().st_size for p in saved if p.is_file())
        ram, limit = machine.free_memory()
        self.limits = {"RAM": (ram + round(ram_in_use), limit), "disk": (disk, "free disk")}
        if (device := devices.free_device_memory()) is not None:
            self.limits["device"] = (device, jax.devices()[0].device_kind)
        if is_for_a_cluster:  # each run makes its own plan on its node
            self.limits = dict.fromkeys(("RAM", "disk"), (10**15, "any cluster"))

    def free(self, place: str) -> float:
        return self.limits[place][0]

    def shortage(self, items: list[Item]) -> str | None:
        """A place where these do not fit."""
        return next((p for p in self.limits if total(items, p) > self.free(p)), None)

    def describe_shortage(self, items: list[Item], place: str) -> str:
        room, limit = self.limits[place]
        largest = max((item for item in items if item.place == place), key=lambda item: item.size)
        return (
            f"this run needs {in_words(total(items, place))} of {place}"
            f"{' memory' * (place == 'device')}, but there is {in_words(room)} ({limit}). "
            f"The largest part is {largest.name}: {in_words(largest.size)}."
        )

    def table(self, items: list[Item]) -> Table:
        table = Table("Memory plan", Column("Needs", justify="right"), "Has", box=box.SIMPLE_HEAD)
        for place, (room, limit) in self.limits.items():
            table.add_row(place, in_words(total(items, place)), f"{in_words(room)} ({limit})")
            for item in items:
                if item.place == place and item.size:
                    table.add_row(f"  {item.name}", in_words(item.size))
        return table


def total(items: list[Item], place: str, cause: str | None = None) -> float:
    return sum(item.size for item in items if item.place == place and cause in (None, item.cause))


def bytes_of(tree: Any) -> float:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def in_words(size: float) -> str:
    return decimal(max(round(size), 0))
