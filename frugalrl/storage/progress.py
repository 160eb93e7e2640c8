"""The run's own part of a checkpoint."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Progress:
    step: int = 0  # agent steps, summed over all environments
    updates: int = 0
    restarts: int = 0
    unpaid_steps: int = 0  # by which free actors ran ahead; they earn no updates
    ended_early_of: int | None = None  # the --total-timesteps under which the script left its loop
    recent_returns: list[float] = field(default_factory=list)
    loss_sums: dict[str, list[float]] = field(default_factory=dict)  # and counts, for the next row
    gauges: dict[str, Any] = field(default_factory=dict)  # latest values, likewise
    longest_episode: int = 0
    best_score: float | None = None
    evaluated_at: int = 0
    evaluation_steps: int = 0  # that the last one took
    seconds: dict[str, float] = field(default_factory=dict)  # the time table, up to this process
    learning_steps: int = 0  # outside warm-ups, likewise
    envs: Any = None

    def has_reached(self, total_timesteps: int) -> bool:
        return max(self.step, self.ended_early_of or 0) >= total_timesteps
