"""Reads metrics.jsonl and TensorBoard's files, without the parts that are damaged."""

import functools
import json
import math
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

RETURN = "charts/episodic_return"
Row = dict[str, Any]
_HEADER, _FOOTER = struct.Struct("<QI"), struct.Struct("<I")
_MOST_NAMED = 10


def rows(file: Path, notes: list[str]) -> list[Row]:
    """Of metrics.jsonl. Its last line may be half written, which is no damage."""
    found, damaged = [], []
    for number, line in enumerate(file.read_bytes().split(b"\n")[:-1], 1):
        if row := _row(line):
            found.append(row)
        elif line.strip():
            damaged.append(number)
    if damaged:
        notes.append(f"Left out what is damaged or not finite in {file}: line {_listed(damaged)}")
    return found


def events(file: Path, notes: list[str]) -> list[Any]:
    """A record is its length, a checksum, the event and a checksum. The last may be cut off."""
    content, found, damaged = file.read_bytes(), [], []
    start, is_lost = 0, False
    while start + _HEADER.size <= len(content):
        length, checksum = _HEADER.unpack_from(content, start)
        end = start + _HEADER.size + length
        if length >= 2**32 or checksum != _checksum_of_length(length):
            damaged += [] if is_lost else [start]
            start, is_lost = start + 1, True  # on to the next record that is whole
            continue
        if end + _FOOTER.size > len(content):
            break
        event = content[start + _HEADER.size : end]
        if _FOOTER.unpack_from(content, end)[0] == masked_crc32c(event):
            found.append(Event.FromString(event))
        else:
            damaged.append(start)
        start, is_lost = end + _FOOTER.size, False
    if damaged:
        notes.append(f"Left out what is damaged in {file}: the record at byte {_listed(damaged)}")
    return found


def _row(line: bytes) -> Row | None:
    try:
        row = json.loads(line.decode())
        # A diagnostic may be null. Anything else that is no number raises an error here.
        row = {name: x for name, x in row.items() if name == RETURN or x is not None}
        is_finite = math.isfinite(sum(row.values()))
        return row if is_finite and "global_step" in row and "wall_time" in row else None
    except (ValueError, AttributeError, TypeError, OverflowError):
        return None


@functools.lru_cache(maxsize=1024)
def _checksum_of_length(length: int) -> int:
    return masked_crc32c(struct.pack("<Q", length))


def _listed(places: Sequence[int]) -> str:
    more = len(places) - _MOST_NAMED
    return ", ".join(map(str, places[:_MOST_NAMED])) + f" and {more:,} more" * (more > 0)
