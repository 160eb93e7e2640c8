"""A run's life: its folder, its step count, what it logs, when it evaluates and when it stops."""

import math
import signal
import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Self

import jax
import numpy as np

from frugalrl import evaluation, folder, timing, trees, video
from frugalrl.envs import Envs, Step
from frugalrl.flags import RunArgs
from frugalrl.progress import Display
from frugalrl.tracking import Tracker

MIN_AUTOMATIC_EVAL_INTERVAL = 100_000
PROFILED_UPDATES = 50


class Run:
    """Wraps a script's loop. Each round calls `keep_going`, `record` and `evaluate_if_due`."""

    def __init__(self, args: RunArgs, envs: Envs) -> None:
        self.step = 0  # agent steps, summed over all environments
        self._args, self._envs = args, envs
        self._clock = timing.Clock()
        self._signal: int | None = None
        self._state: Any = None
        self._model: Any = None

        self._updates = 0
        self._running_updates: Sequence[Mapping[str, Any]] = []
        self._losses: defaultdict[str, list[float]] = defaultdict(list)
        self._last_log = (0, self._clock.seconds())
        self._warm_up: tuple[int, dict[str, float]] | None = None  # step and clock at its end
        self._profiler = ExitStack()
        self._profile_until = math.inf

        self._evaluates = args.eval_interval != 0 and args.eval_episodes != 0
        self._next_evaluation = args.eval_interval or MIN_AUTOMATIC_EVAL_INTERVAL
        self._best_score: float | None = None

    def __enter__(self) -> Self:
        if self._args.capture_video:
            video.check_rendering(self._envs)
        self.dir = folder.create(self._args)
        self._tracker = Tracker(self.dir, self._args)
        protocol = f"{self._envs.protocol}; time limit {self._envs.time_limit or 'none'}"
        folder.describe(self.dir, self._args, protocol)
        self._tracker.log_code(self.dir)
        self._display = Display(self._args.total_timesteps)
        self._display.say(f"Run folder: {self.dir}\nDevice: {jax.devices()[0].device_kind}")
        self._display.say(f"Environment: {protocol}")
        # A handler that only sets a flag cannot tear a step or a file in two.
        in_main_thread = threading.current_thread() is threading.main_thread()
        signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        self._old_handlers = {number: signal.signal(number, self._on_signal) for number in signals}
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            self._profiler.close()
            self._display.close(self.step)
            self._wrap_up(failed=error_type is not None)
        finally:
            self._tracker.close(exit_code=int(error_type is not None))
            for number, handler in self._old_handlers.items():
                signal.signal(number, handler)
        if self._signal is not None and error_type is None:
            raise SystemExit(128 + self._signal)

    def timed(self, phase: str) -> AbstractContextManager[None]:
        """Charge the time in this block to a row of the time table."""
        return self._clock.timed(phase)

    def keep_going(self, state: Any) -> bool:
        self._state = state
        return not self._finished() and not self._told_to_stop()

    def record(
        self,
        step: Step,
        losses: Sequence[Mapping[str, Any]] = (),
        gauges: Mapping[str, float] | None = None,
    ) -> None:
        """Count a step of all environments, and log what is due.

        `losses` has a dict for each update just started; they are averaged over a log interval.
        They are read one call later, so that the device need not finish them now.
        """
        previous_step, self.step = self.step, self.step + len(step.rewards)
        for episode in step.episodes:
            score, length = episode.score, episode.length
            self._log({"charts/episodic_return": score, "charts/episodic_length": length})
        self._collect_losses()
        self._running_updates = losses
        self._updates += len(losses)
        if losses and self._warm_up is None:
            self._end_warm_up()
        if self._updates >= self._profile_until:
            self._collect_losses()
            self._profiler.close()
            self._profile_until = math.inf
        interval = self._args.log_interval
        if self.step // interval > previous_step // interval or self._finished():
            self._log_interval(gauges or {})
        self._display.advance(self.step, [episode.score for episode in step.episodes])

    def evaluate_if_due(self, policy: evaluation.Policy, model: Any) -> None:
        """Play `policy(model, obs, key)` when it is time to, and keep the best model."""
        self._model = model
        if self._evaluates and (self._finished() or self.step >= self._next_evaluation):
            self._evaluate(policy)
        elif self._finished() and self._args.capture_video:
            self._play(policy, 1)

    def _finished(self) -> bool:
        return self.step >= self._args.total_timesteps

    def _told_to_stop(self) -> bool:
        out_of_time = self._clock.elapsed() >= (self._args.max_seconds or math.inf)
        return out_of_time or self._signal is not None

    def _on_signal(self, number: int, _: object) -> None:
        if number == self._signal == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._signal = number

    def _log(self, metrics: Mapping[str, float]) -> None:
        self._tracker.log(self.step, self._clock.elapsed(), metrics)

    def _collect_losses(self) -> None:
        running, self._running_updates = self._running_updates, []
        with self.timed("updates"):
            for losses in running:
                for name, value in losses.items():
                    self._losses[name].append(float(value))
                    if not math.isfinite(self._losses[name][-1]):
                        raise FloatingPointError(f"{name} is {value} at step {self.step:,}")

    def _end_warm_up(self) -> None:
        self._collect_losses()  # the first update has now been compiled and run
        if self._args.profile:
            self._profiler.enter_context(jax.profiler.trace(self.dir / "profile"))
            self._profile_until = self._updates + PROFILED_UPDATES
        self._warm_up = (self.step, self._clock.seconds())

    def _log_interval(self, gauges: Mapping[str, float]) -> None:
        last_step, last_clock = self._last_log
        seconds = self._clock.seconds(since=last_clock)
        self._last_log = (self.step, self._clock.seconds())
        row = {"charts/SPS": (self.step - last_step) / sum(seconds.values()), **gauges}
        row |= {name: float(np.mean(values)) for name, values in self._losses.items()}
        row |= {f"time/{phase}": round(share, 4) for phase, share in timing.shares(seconds).items()}
        self._losses.clear()
        self._log(row)

    def _play(self, policy: evaluation.Policy, count: int) -> list[evaluation.Episode]:
        self._collect_losses()
        film = self.dir / "videos" / f"step-{self.step}.mp4" if self._args.capture_video else None
        seed = (self._args.seed, evaluation.DURING_TRAINING, self.step)
        with self.timed("evaluation"):
            episodes = evaluation.play(
                self._envs, policy, self._model, count, seed, film, self._told_to_stop
            )
            if film and episodes:
                self._tracker.log_video(self.step, film)
        return episodes

    def _evaluate(self, policy: evaluation.Policy) -> None:
        episodes = self._play(policy, self._args.eval_episodes)
        if not episodes:
            return
        score = float(np.mean([episode.score for episode in episodes]))
        lengths = [episode.length for episode in episodes]
        self._log({"eval/episodic_return": score, "eval/episodic_length": float(np.mean(lengths))})
        self._display.say(f"Evaluation at step {self.step:,}: {score:.1f}")
        if self._best_score is None or score >= self._best_score:
            self._best_score = score
            self._save_model(folder.BEST_MODEL)
        if interval := self._args.eval_interval:
            self._next_evaluation = (self.step // interval + 1) * interval
        else:
            # Every environment is stepped until the longest game ends. Such a step costs no more
            # than a training step, so ten times as many of those keep the share under a tenth.
            played = len(lengths) * max(lengths)
            self._next_evaluation = self.step + max(MIN_AUTOMATIC_EVAL_INTERVAL, 10 * played)

    def _save_model(self, name: str) -> None:
        with self.timed("saving"):
            trees.save(self.dir / name, self._model)

    def _wrap_up(self, failed: bool) -> None:
        if not failed and self._model is not None:
            self._collect_losses()
            if self._best_score is None:  # never evaluated, so the last model stands as the best
                self._save_model(folder.BEST_MODEL)
            if self._args.save_model:
                self._save_model(folder.FINAL_MODEL)

        first_step, warm_up = self._warm_up or (self.step, {})
        seconds = self._clock.seconds(since=warm_up)
        learning = sum(seconds.values()) - seconds["evaluation"] - seconds["saving"]
        advice = timing.advice(seconds, self._args)
        if warm_up:
            seconds["warm-up"] = sum(warm_up.values())
        summary = {
            "global_step": self.step,
            "updates": self._updates,
            "finished": self._finished() and not failed,
            "steps_per_second": (self.step - first_step) / learning,
            # After a failure in mid-round, the state's buffers may have been donated.
            "state_digest": None if failed else trees.digest(self._state),
            "best_eval_return": self._best_score,
            "seconds": seconds,
        }
        folder.write_json(self.dir / "summary.json", summary)
        if not failed:
            self._display.say(timing.table(seconds))
            self._display.say(advice)
            if self._args.profile and self._warm_up is None:
                self._display.say("--profile wrote nothing: the run ended before its first update.")
            self._display.say(f"{'Finished' if self._finished() else 'Stopped'}: {self.dir}")
