"""Brings new environments to where a record ends, by playing its actions again.

The actions pass through `Envs.step`, so frame stacks, masks, lives and scores come back with the
emulators. Each environment is held until the round in which it was seeded.
"""

from collections.abc import Callable

import numpy as np

from frugalrl.envs import faults
from frugalrl.envs.base import Envs
from frugalrl.envs.record import SavedRecord, checksums
from frugalrl.errors import explanation


class Failure(Exception):
    """Says why the environments were not rebuilt. They then need a `restart`."""


def saved_record(envs: Envs) -> SavedRecord | None:
    assert envs.record
    return envs.record.saved(_checksums(envs))


def rebuild(envs: Envs, saved: SavedRecord, before_round: Callable[[], None]) -> None:
    """The environments must be new. `before_round` may raise, to give up."""
    record, envs.record = envs.record, None
    assert record
    try:
        with envs._blame:
            envs._begin_games(envs._reseed(saved.seed_numbers))
        if (checksums(envs._now.arrays, range(envs.num_envs)) != saved.first_checksums).any():
            raise Failure("the same seed gave another first observation")
        _play(envs, saved, before_round)
        if (_checksums(envs) != saved.last_checksums).any():
            raise Failure("the same seed and actions led to another observation or score")
    except Exception as error:  # one that takes another course may refuse an old action
        if faults.is_marked(error):
            raise Failure(str(explanation(error))) from error
        raise
    finally:
        envs.record, envs.is_mid_step = record, False
    record.load(saved)
    envs._plan_seeds(record.due_number, record.is_due)


def _play(envs: Envs, saved: SavedRecord, before_round: Callable[[], None]) -> None:
    joins = set(saved.seeded_at.tolist())
    for now, actions in enumerate(saved.actions, start=min(joins)):
        before_round()
        if now in joins:
            held = np.flatnonzero(saved.seeded_at > now)
            envs._hold(saved.seeded_at > now)
        envs.step(actions)
        if len(held):
            envs._forget_games(held)
    envs._hold(np.zeros(envs.num_envs, bool))


def _checksums(envs: Envs) -> np.ndarray:
    arrays = [*envs._now.arrays, envs._scores, envs._lengths]
    return checksums([*arrays, envs.ram] if envs.is_atari else arrays, range(envs.num_envs))
