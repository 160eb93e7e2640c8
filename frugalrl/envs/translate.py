"""What `Envs` does to observations and actions, for an environment that someone else steps."""

from typing import Any

import gymnasium as gym
import numpy as np

from frugalrl.envs.actions import Discrete, nested
from frugalrl.envs.base import Envs
from frugalrl.envs.observations import Part, leaves_of_space
from frugalrl.envs.spec import MASK_KEY, ArraySpec, RawObs, leaf_at, leaf_name
from frugalrl.errors import UsageError

Named = dict[str, Any]  # a batch for each part of the observation, and the mask


class Translator:
    """It takes over the frame stacks of `envs`, which must not be stepped again."""

    def __init__(self, envs: Envs) -> None:
        self._observer, self._actions, self._maps = envs._observer, envs._actions, envs._obs_maps
        self._parts = self._observer.parts
        self._names = [leaf_name(part.path) for part in self._parts.arrays]
        self.action_parts = {  # by the keys and indices that lead to each
            keys: ArraySpec(part.shape, part.dtype)
            for keys, part in leaves_of_space(self._actions.own)
        }
        self.stacks_frames = any(frames and frames.stack for frames in self._observer.frames)
        self._mask_size = None if envs._now.masks is None else envs._now.masks[0].size
        self.prepared = {  # what `prepare` gives
            name: ArraySpec(frames.shape if frames else part.space.shape, part.space.dtype)
            for name, part, frames in self._each()
        }
        if self._mask_size:
            self.prepared[MASK_KEY] = ArraySpec((self._mask_size,), bool)
        self.spaces = {name: part.space for name, part, _ in self._each()}
        self.framed = [name for name, _, frames in self._each() if frames]

    def first(self, envs: Envs) -> Named:
        """What `prepare` gives for their first observation."""
        return self.prepare(envs._now, new_games=np.ones(envs.num_envs, bool))

    def read(self, obs: Any, masks: Any) -> RawObs:
        """`obs` is a vector environment's batch, or a list of single observations."""
        arrays = [self._batch(name, part, obs) for name, part, _ in self._each()]
        if masks is None and self._parts.has_mask:
            masks = _column(obs, (MASK_KEY,), MASK_KEY)
        raw = RawObs(arrays, self._mask_rows(masks))
        if len(sizes := {len(batch) for batch in [*arrays, raw.masks] if batch is not None}) > 1:
            raise UsageError(f"the arrays of this batch differ in length: {sorted(sizes)}")
        return raw

    def prepare(self, raw: RawObs, new_games: np.ndarray) -> Named:
        """With images resized and stacked, unless they came so."""
        self._observer.check(raw.arrays)
        named = {}
        for (name, part, frames), batch in zip(self._each(), raw.arrays, strict=True):
            if frames and batch.shape[1:] == part.space.shape:
                if new_games.all() or not frames.stack:
                    batch = frames.start(batch)
                else:
                    screens, batch = batch, frames.advance(batch)
                    batch = frames.reset(screens, new_games) if new_games.any() else batch
            named[name] = batch
        if raw.masks is not None:
            mask = np.array([np.ravel(row) for row in raw.masks], bool)
            named[MASK_KEY] = mask | ~mask.any(axis=1, keepdims=True)  # as at an episode's end
        return named

    def convert(self, named: Named) -> Any:
        """The observations as the script sees them. This and `decode` work under `jit` too."""
        mask = None
        if self._mask_size:
            assert isinstance(self._actions, Discrete)
            mask = self._actions.offered_mask(named[MASK_KEY])
        obs = self._observer.convert([named[name] for name in self._names], mask)
        for function in self._maps:
            obs = function(obs)
        return obs

    def decode(self, actions: Any) -> Any:
        """The environment's own actions, in the form that a vector environment takes."""
        return nested(self._actions.own, iter(self.decode_parts(actions)))

    def decode_parts(self, actions: Any) -> list[Any]:
        """A batch for each of `action_parts`."""
        own = self._actions.decode(actions)
        return [leaf_at(own, keys).astype(part.dtype) for keys, part in self.action_parts.items()]

    def _each(self) -> Any:
        return zip(self._names, self._parts.arrays, self._observer.frames, strict=True)

    def _batch(self, name: str, part: Part, obs: Any) -> np.ndarray:
        values = _column(obs, part.keys, name)
        if part.unflattened is not None:
            values = [gym.spaces.flatten(part.unflattened, value) for value in values]
        try:
            batch = np.asarray(values)
            with np.errstate(invalid="ignore"):
                cast = batch.astype(part.space.dtype)
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name} is not a batch of numbers: {error}") from error
        shapes = dict.fromkeys([part.space.shape, self.prepared[name].shape])
        if batch.ndim == 0 or len(batch) == 0 or batch.shape[1:] not in shapes:
            wanted = " or ".join(str(("batch", *shape)).replace("'", "") for shape in shapes)
            hint = " For one observation, pass [obs]." if batch.shape in shapes else ""
            raise UsageError(f"{name} has the shape {batch.shape}, not {wanted}.{hint}")
        if cast.dtype.kind != "f" and (cast != batch).any():
            culprit = batch[cast != batch].flat[0]
            raise UsageError(f"{name} holds {culprit}, but the run's was of {cast.dtype}")
        return cast

    def _mask_rows(self, masks: Any) -> np.ndarray | None:
        if masks is None and self._mask_size is None:
            return None
        if self._mask_size is None:
            raise UsageError("this run was trained without masks, so its policy takes none")
        if masks is None:
            raise UsageError("this run was trained with masks of legal actions: pass them as masks")
        # A row may be one mask for each choice, as `space.sample` takes them.
        rows = [np.hstack(list(row)) if np.iterable(row) else np.ravel(row) for row in masks]
        if any(row.size != self._mask_size or not np.isin(row, (0, 1)).all() for row in rows):
            raise UsageError(f"masks needs {self._mask_size} zeros and ones for each observation")
        return np.array(rows, bool)


def _column(obs: Any, keys: tuple[Any, ...], name: str) -> Any:
    try:
        return [leaf_at(one, keys) for one in obs] if type(obs) is list else leaf_at(obs, keys)
    except (LookupError, TypeError) as error:
        raise UsageError(f"the observations lack {name}, which the run's had") from error
