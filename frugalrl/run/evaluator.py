"""When a run evaluates, and which model it keeps as its best."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from frugalrl import errors
from frugalrl.compute.stopping import Stopper
from frugalrl.envs import Envs, Episode, faults
from frugalrl.flags import RunArgs
from frugalrl.logs import timing
from frugalrl.logs.numbers import score_text
from frugalrl.logs.recorder import Recorder
from frugalrl.logs.terminal import say
from frugalrl.run import evaluation
from frugalrl.storage import folder, models, trees
from frugalrl.storage.progress import Progress

MIN_AUTOMATIC_EVAL_INTERVAL = 100_000
_SECOND_ENVIRONMENT = (
    "That was in an evaluation, which opens environments beside those of training. "
    "If only one can be open, add --eval-episodes 0."
)


class Evaluator:
    def __init__(
        self,
        args: RunArgs,
        progress: Progress,
        run_dir: Path,
        code: dict[str, str],
        envs: Envs,
        recorder: Recorder,
        stopper: Stopper,
        broken_in: Callable[[Any], str | None],
    ) -> None:
        self._args, self._progress, self._run_dir = args, progress, run_dir
        self._code, self._envs, self._recorder = code, envs, recorder
        self._stopper, self._broken_in = stopper, broken_in
        self.model: Any = None  # the newest
        self.was_cut_short = False

    def next_step(self) -> float:
        args, progress = self._args, self._progress
        if args.eval_interval == 0 or args.eval_episodes == 0:
            return math.inf
        if args.eval_interval:
            return (progress.evaluated_at // args.eval_interval + 1) * args.eval_interval
        # An evaluation step costs no more than a training step, so ten times as many of those
        # keep its share under a tenth.
        gap = max(MIN_AUTOMATIC_EVAL_INTERVAL, 10 * progress.evaluation_steps)
        return progress.evaluated_at + gap

    def evaluate_if_due(self, policy: evaluation.Policy, model: Any) -> None:
        self.model, progress = model, self._progress
        if progress.step == progress.evaluated_at:
            return
        is_last = progress.has_reached(self._args.total_timesteps)
        if (due := self.next_step()) < math.inf:
            if is_last or progress.step >= due:
                self._evaluate(policy)
        elif is_last and self._args.capture_video:
            self._play(policy, 1)

    def save_last_model(self) -> None:
        if self.model is None:
            return
        if self._progress.best_score is None:  # never evaluated, so the last stands as the best
            self._save_model(folder.BEST_MODEL)
        if self._args.save_model:
            self._save_model(folder.FINAL_MODEL)

    def _evaluate(self, policy: evaluation.Policy) -> None:
        progress = self._progress
        if not (episodes := self._play(policy, self._args.eval_episodes)):
            return
        score = float(np.mean([episode.score for episode in episodes]))
        lengths = [episode.length for episode in episodes]
        row = {"eval/episodic_return": score, "eval/episodic_length": float(np.mean(lengths))}
        line = f"Evaluation at step {progress.step:,}: {score_text(score)}"
        if (success := evaluation.success_rate(episodes)) is not None:
            row["eval/success"] = success
            line += f", with {success:.0%} success"
        if cut := evaluation.cut_short(self._envs, self._notes(), episodes):
            row["eval/cut_episodes"] = cut
            line += f". {evaluation.describe_cut(cut, episodes)}"
        self._recorder.write(row)
        say(line)
        # Every environment is stepped until the longest game ends.
        progress.evaluation_steps = len(lengths) * max(lengths)
        if progress.best_score is None or score >= progress.best_score:
            self._save_model(folder.BEST_MODEL)
            progress.best_score = score

    def _play(self, policy: evaluation.Policy, count: int) -> list[Episode]:
        self._recorder.read_all()
        args, step = self._args, self._progress.step
        film = self._run_dir / "videos" / f"step-{step}.mp4" if args.capture_video else None
        seed = (args.seed, evaluation.DURING_TRAINING, step)
        with timing.timed("evaluation"), timing.on_clock(None):
            try:
                notes, is_told = self._notes(), self._stopper.is_told
                episodes = evaluation.play(
                    self._envs, policy, self.model, count, seed, film, is_told, notes
                )
            except Exception as error:
                if faults.is_marked(error):
                    error.add_note(_SECOND_ENVIRONMENT)
                raise
            if film and episodes:
                self._recorder.tracker.log_video(step, film)
        self.was_cut_short = not episodes
        if episodes:
            self._progress.evaluated_at = step
            self._stopper.has_progressed = True
        return episodes

    def _notes(self) -> models.Notes:
        return models.Notes(self._envs.statistics(), self._code, self._progress.longest_episode)

    @timing.timed("saving")
    def _save_model(self, name: str) -> None:
        if broken := self._broken_in(self.model):
            step = self._progress.step
            raise errors.not_finite(f"the model's {broken} is not finite at step {step:,}")
        models.write(self._run_dir / name, dict(trees.named_arrays(self.model)), self._notes())
