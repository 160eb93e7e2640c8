"""Why a run may not be learning: one line for each likely cause, once, with a flag to try."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from frugalrl.args import flag, spelled
from frugalrl.checkpoint import Progress
from frugalrl.errors import warn

EPISODES = 20  # the scores of the first so many are compared with those of the last
FEWEST_EPISODES = 5  # so are these alone, as long episodes may be learned within the first 20
PATIENCE = 500_000  # steps; a shorter run is judged from its half
LEAST_ENTROPY = 0.02  # of discrete actions; one that has a probability of 0.997 leaves about this
LEAST_CONTINUOUS_ENTROPY = -2.0  # for each dimension, which is a standard deviation of 0.03
MOST_AT_BOUNDS = 0.5
VALUE_MARGIN = 10  # times what typical rewards can add up to
_VALUES = ("losses/q_values", "losses/qf1_values", "losses/values")
_TO_EXPLORE = (
    "exploration_fraction",  # where it is set, it takes the place of the next
    "exploration_steps",
    "ent_coef",
    "entropy_lambda",
    "learning_starts",
)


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
        if not math.isfinite(score):  # no rise could be told
            self._rule_out("reward", "entropy", "bounds")

    def check(self, row: Mapping[str, float]) -> None:
        progress, first = self._progress, self._progress.first_returns
        self._check_values(row)
        if self._have_scores_risen(errors=3):  # as luck seldom does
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
        self._say("reward", cause, "larger", _TO_EXPLORE)
        if self._have_scores_risen(errors=2):  # too soon to tell
            return
        if share > MOST_AT_BOUNDS:
            cause = f"scores have not risen, and {share:.0%} of actions are at their bounds"
            self._say("bounds", cause, "smaller", ["learning_rate", "policy_lr"])
        if (entropy := row.get("losses/entropy", math.inf)) < self._least_entropy():
            cause = f"scores have not risen, and the policy's entropy is gone, at {entropy:.2g}"
            of_sac = "target_entropy" if getattr(self._args, "autotune", True) else "alpha"
            self._say("entropy", cause, "larger", ["ent_coef", of_sac])

    def _check_values(self, row: Mapping[str, float]) -> None:
        if not isinstance(gamma := getattr(self._args, "gamma", None), Real):
            return
        value = max((row[name] for name in _VALUES if name in row), key=abs, default=0)
        reward = row.get("charts/reward_scale")
        if reward is None or not getattr(self._args, "normalize_rewards", False):  # size unknown
            reward = max(map(abs, self._progress.recent_returns), default=math.inf) + 1
        if abs(value) * (1 - float(gamma)) > VALUE_MARGIN * reward:
            cause = f"values are diverging: {value:.3g} is far more than the rewards add up to"
            self._say("values", cause, "smaller", ["learning_rate", "q_lr", "value_lr"])

    def _have_scores_risen(self, errors: float) -> bool:
        first, recent = self._progress.first_returns, self._progress.recent_returns[EPISODES:]
        if len(first) < EPISODES or len(recent) < EPISODES:
            return False
        return any(_is_higher(recent, x, errors) for x in (first, first[:FEWEST_EPISODES]))

    def _least_entropy(self) -> float:
        """Minus infinity where the kind of the actions is not known."""
        if self._envs is None:
            return -math.inf
        if self._envs.choices:
            return LEAST_ENTROPY
        space = self._envs.action_space
        if not (isinstance(space, Box) and space.dtype.kind == "f"):
            return -math.inf
        return LEAST_CONTINUOUS_ENTROPY * math.prod(space.shape)

    def _rule_out(self, *causes: str) -> None:
        settled = self._progress.settled_causes
        settled += [cause for cause in causes if cause not in settled]

    def _say(self, cause: str, text: str, change: str, names: Sequence[str]) -> None:
        """With the first of these flags that the script uses."""
        if cause in self._progress.settled_causes:
            return
        self._rule_out(cause)
        values = {name: vars(self._args).get(name) for name in names}
        advice = [
            f" Try a {change} {flag(name)} than {spelled(value)}."
            for name, value in values.items()
            if value is not None
        ]
        warn(f"at step {self._progress.step:,}, {text}.{''.join(advice[:1])}")


def _is_higher(scores: Sequence[float], earlier: Sequence[float], errors: float) -> bool:
    """By that many standard errors."""
    with np.errstate(all="ignore"):  # a score may be too large to square
        error = np.sqrt(sum(np.var(x, ddof=1) / len(x) for x in (scores, earlier)))
        return bool(np.mean(scores) > np.mean(earlier) + errors * error)
