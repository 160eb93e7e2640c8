"""The environments as a part of each checkpoint, and what a resume says of them.

The libraries' simulators are rebuilt from their actions. The user's are saved as objects.
"""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from frugalrl.compute.stopping import Stopper
from frugalrl.envs import Envs, rebuilding
from frugalrl.envs.on_gymnasium import GymnasiumEnvs
from frugalrl.envs.record import SavedRecord
from frugalrl.errors import warn
from frugalrl.logs.terminal import say
from frugalrl.storage import models, saving, trust


class ActionRecord:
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
            if envs.is_mid_step:  # a rebuild would only repeat the fault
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


class Objects:
    """A store of the user's environments: their wrappers' statistics, and if wanted the objects.

    Those are pickles, so they are signed, and a stranger's are not opened.
    """

    NAME = saving.OBJECTS

    def __init__(self, all_envs: Sequence[GymnasiumEnvs], is_wanted: bool) -> None:
        self._all_envs, self._is_wanted = all_envs, is_wanted
        size = all_envs[0].saved_size if is_wanted else 0
        self.obstacle = size if isinstance(size, str) else None
        self._has_warned = False
        self._path: Path | None = None

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = models.as_arrays(self._all_envs[0].statistics())
        if self._is_wanted and not self.obstacle:
            path.with_suffix("").mkdir()
            for index, envs in enumerate(self._all_envs):
                if why := next(filter(None, envs.save_objects(self._files(path, index))), None):
                    self._warn_once(f"a resume from here makes an environment anew: {why}")
                elif not envs.is_mid_step:
                    arrays |= {f"{index}/{name}": x for name, x in envs.episodes_so_far().items()}
            arrays["signature"] = _signature(path)
        np.savez(path, **arrays)

    def load(self, path: Path) -> None:
        self._path = path

    def restore(self, run_dir: Path, with_objects: bool, trusted: bool) -> bool:
        """Returns whether the episodes go on. If not, the objects that were loaded still do."""
        path = self._path
        assert path
        with np.load(path) as file:
            saved = dict(file)
        goes_on = with_objects = with_objects and self._is_wanted and "signature" in saved
        if with_objects and not (trusted or saved["signature"].item() == _signature(path) != ""):
            raise trust.refusal(run_dir, "its environments are pickles, which can run any code")
        for index, envs in enumerate(self._all_envs):
            if with_objects:
                files = [file if file.exists() else None for file in self._files(path, index)]
                why = next(filter(None, envs.load_objects(files)), None)
                if why := why or (None if all(files) else "it could not be saved"):
                    self._warn_once(f"new episodes start, and an environment is made anew: {why}")
                goes_on = goes_on and not why and f"{index}/starts" in saved
            envs.set_statistics(models.statistics_in(saved))
        for index, envs in enumerate(self._all_envs if goes_on else []):
            own = {name: x for name, x in saved.items() if name.startswith(f"{index}/")}
            envs.go_on({name.partition("/")[2]: x for name, x in own.items()})
        return goes_on

    def _files(self, path: Path, index: int) -> list[Path]:
        count = self._all_envs[index].num_envs
        return [path.with_suffix("").resolve() / f"{index}-{env}.pickle" for env in range(count)]

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            warn(message)
        self._has_warned = True


def _signature(path: Path) -> str:
    return trust.sign_files(path.with_suffix(""), path.with_suffix("").glob("*.pickle"))
