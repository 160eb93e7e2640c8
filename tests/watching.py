"""What a run compiles, sends to the device and gives to its updates."""

import os
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass, field

import jax
import numpy as np
import pytest

from frugalrl import TrainingRun, serialize
from frugalrl.update import Update


@dataclass
class Seen:
    first_state: dict = field(default_factory=dict)  # arrays by name, as the loop first saw them
    shapes: dict = field(default_factory=dict)  # for each update, the args and what else it got
    early_compilations: list = field(default_factory=list)
    late_compilations: list = field(default_factory=list)
    # The others are of the counted steps.
    steps: int = 0
    calls: int = 0  # of the script's main update
    transfers: int = 0


@contextmanager
def first_state():
    """Of the run in this block, as its loop first sees it."""
    arrays, at_an_iteration = {}, TrainingRun._evaluate_if_due

    def noting(training):
        if not arrays:
            named = dict(serialize.named_arrays(training._state))
            arrays.update(jax.tree.map(np.array, named))
        return at_an_iteration(training)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingRun, "_evaluate_if_due", noting)
        yield arrays


@contextmanager
def compilations():
    events = []

    def listen(event, seconds, **details):
        if event.startswith("/jax/core/compile/"):  # tracing too, which no cache saves
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def guard(level):
    """As `jax.transfer_guard`, but for all threads. On a CPU it sees only this direction."""
    jax.config.update("jax_transfer_guard_host_to_device", level)


@contextmanager
def transfers_counted_in(seen):
    """XLA reports them on the process's stderr."""
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as log:
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            guard("allow")
            os.dup2(stderr, 2)
            os.close(stderr)
        log.seek(0)
        seen.transfers = log.read().count(b"host-to-device transfer")


@contextmanager
def watched(warm, counted):
    """Compilations are late from the step `warm` on. Transfers count from there to `counted`."""
    seen, step = Seen(), 0
    end_iteration, call = TrainingRun._end_iteration, Update.__call__

    def noting_call(update, args, *given):
        if update not in seen.shapes:
            seen.shapes[update] = args, jax.eval_shape(lambda *given: given, *given)
        seen.calls += update.__name__ == "update" and warm <= step < counted
        return call(update, args, *given)

    def noting_end(training, *given, **options):
        nonlocal step
        end_iteration(training, *given, **options)
        if warm <= step < counted:
            seen.steps += training.step - step
        if step < warm <= training.step:
            seen.early_compilations = events.copy()
        step = training.step
        guard("log_explicit" if warm <= step < counted else "allow")

    with (
        first_state() as seen.first_state,
        compilations() as events,
        transfers_counted_in(seen),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(Update, "__call__", noting_call)
        patch.setattr(TrainingRun, "_end_iteration", noting_end)
        yield seen
    seen.late_compilations = events[len(seen.early_compilations) :]
