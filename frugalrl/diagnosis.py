"""Why a run may not be learning: one line for each likely cause, once, with a flag to try."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from frugalrl.args import flag, spelled
from frugalrl.checkpoint import Progress
from frugalrl.errors import warn

EPISODES = 20  # the scores of the first so many are compared with those of the last
PATIENCE = 500_000  # steps; a shorter run is judged from its half
LEAST_ENTROPY = 0.02  # of discrete actions; one that has a probability of 0.997 leaves about this
LEAST_CONTINUOUS_ENTROPY = -2.0  # for each dimension, which is a standard deviation of 0.03
MOST_AT_BOUNDS = 0.6
VALUE_MARGIN = 10  # times what typical rewards can add up to
_VALUES = ("losses/q_values", "losses/qf1_values", "losses/values")


class Diagnosis:
    """It reads scores and logged metrics only, so it serves a changed script too.

    A solved task also leaves little entropy, and often actions at their bounds. So those two are
    causes only in a run whose scores have never risen.
    """

    def __init__(self, args: Any, progress: Progress, envs: Any) -> None:
        self._args, self._progress, self._envs = args, progress, envs
        if args.init_from or (progress.recent_returns and not progress.first_returns):
            self._rule_out("reward", "entropy", "bounds")  # its untrained scores are not known

    def add_score(self, score: float) -> None:
        first = self._progress.first_returns
        if len(first) < EPISODES:
            first.append(score)
        if score != first[0]:
            self._rule_out("reward")

    def check(self, row: Mapping[str, float]) -> None:
        progress, first = self._progress, self._progress.first_returns
        self._check_values(row)
        if self._have_scores_risen():
            self._rule_out("entropy", "bounds")
        if progress.step < min(self._args.total_timesteps / 2, PATIENCE) or not progress.updates:
            return

        share = row.get("charts/actions_at_bounds", 0)
        if share > MOST_AT_BOUNDS and self._envs and self._envs.has_limited_actions:
            cause = f"{share:.0%} of actions are at the limit that unbounded ones are given"
            self._say("limit", cause, "larger", ["action_limit"])
            self._rule_out("bounds")
        if len(progress.recent_returns) < 2 * EPISODES or not first:
            return
        cause = f"no reward seen yet tells episodes apart, as all have scored {first[0]:g}"
        to_explore = ["exploration_steps", "ent_coef", "entropy_lambda", "learning_starts"]
        self._say("reward", cause, "larger", to_explore)
        if share > MOST_AT_BOUNDS:
            cause = f"scores have not risen, and {share:.0%} of actions are at their bounds"
            self._say("bounds", cause, "smaller", ["learning_rate", "policy_lr"])
        if (entropy := row.get("losses/entropy", math.inf)) < self._least_entropy():
            cause = f"scores have not risen, and the policy's entropy is gone, at {entropy:.2g}"
            self._say("entropy", cause, "larger", ["ent_coef", "target_entropy"])

    def _check_values(self, row: Mapping[str, float]) -> None:
        value = max((row[name] for name in _VALUES if name in row), key=abs, default=0)
        reward = row.get("charts/reward_scale", 1)
        if not getattr(self._args, "normalize_rewards", False):  # their size is not known
            reward = max(map(abs, self._progress.recent_returns), default=math.inf) + 1
        if abs(value) * (1 - getattr(self._args, "gamma", 1)) > VALUE_MARGIN * reward:
            cause = f"values are diverging: {value:.3g} is far more than the rewards add up to"
            self._say("values", cause, "smaller", ["learning_rate", "q_lr", "value_lr"])

    def _have_scores_risen(self) -> bool:
        """By three standard errors, as luck seldom does."""
        first, recent = self._progress.first_returns, self._progress.recent_returns[EPISODES:]
        if len(first) < EPISODES or len(recent) < EPISODES:
            return False
        error = math.sqrt(sum(statistics.variance(x) / len(x) for x in (first, recent)))
        return statistics.fmean(recent) > statistics.fmean(first) + 3 * error

    def _least_entropy(self) -> float:
        if self._envs is None or self._envs.choices:
            return LEAST_ENTROPY if self._envs else -math.inf
        return LEAST_CONTINUOUS_ENTROPY * self._envs.action_bounds.shape[1]

    def _rule_out(self, *causes: str) -> None:
        settled = self._progress.settled_causes
        settled += [cause for cause in causes if cause not in settled]

    def _say(self, cause: str, text: str, change: str, names: Sequence[str]) -> None:
        """With the first of these flags that the script uses."""
        if cause in self._progress.settled_causes:
            return
        self._rule_out(cause)
        values = {name: getattr(self._args, name, None) for name in names}
        advice = [
            f" Try a {change} {flag(name)} than {spelled(value)}."
            for name, value in values.items()
            if value is not None
        ]
        warn(f"at step {self._progress.step:,}, {text}.{''.join(advice[:1])}")
