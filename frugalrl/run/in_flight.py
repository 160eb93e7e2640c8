"""The episodes in flight, as a part of each checkpoint, and what a resume says of them."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from frugalrl.compute.stopping import Stopper
from frugalrl.envs import Envs, rebuilding
from frugalrl.envs.record import SavedRecord
from frugalrl.errors import warn
from frugalrl.logs.terminal import say


class InFlight:
    """A store. Either all of a run's environments are rebuilt, or all start new episodes."""

    NAME = "action-record"

    def __init__(self, all_envs: Sequence[Envs], most_seconds: float) -> None:
        self._all_envs, self._most_seconds = all_envs, most_seconds
        self._saved: dict[str, np.ndarray] = {}
        for envs in all_envs:
            envs.start_record()

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {}
        for index, envs in enumerate(self._all_envs):
            if envs.record is None or envs.record.is_mid_step:
                arrays["obstacle"] = "the run ended with an error in one of their steps"
            elif (saved := rebuilding.saved_record(envs)) is None:
                arrays["obstacle"] = "an episode was too long for its actions to be kept"
            else:
                arrays |= {f"{index}/{name}": value for name, value in saved._asdict().items()}
        np.savez(path, **arrays)

    def load(self, path: Path) -> None:
        with np.load(path) as saved:
            self._saved = dict(saved)

    def rebuild(self, stopper: Stopper) -> bool:
        """Returns whether the loaded episodes go on. A signal ends the program."""
        started, saved, self._saved = time.monotonic(), self._saved, {}
        limit, steps = self._most_seconds, 0

        def check_time() -> None:
            if stopper.signal is not None:
                raise SystemExit(128 + stopper.signal)
            if time.monotonic() - started > limit:
                raise rebuilding.Failure(f"that takes longer than --rebuild-seconds {limit:g}")

        try:
            if "obstacle" in saved:
                raise rebuilding.Failure(saved["obstacle"].item())
            for index, envs in enumerate(self._all_envs):
                fields: list[Any] = [saved[f"{index}/{name}"] for name in SavedRecord._fields]
                record = SavedRecord(*fields)
                rebuilding.rebuild(envs, record, check_time)
                steps += int((record.round - record.seeded_at).sum())
        except rebuilding.Failure as cause:
            warn(f"new episodes start, as the environments could not be rebuilt: {cause}.")
            return False
        seconds = time.monotonic() - started
        say(f"Rebuilt the environments from {steps:,} actions in {seconds:.1f} s.")
        return True
