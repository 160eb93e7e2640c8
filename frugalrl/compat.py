"""A run's life: its step count, and when it logs, evaluates, saves and stops."""

import errno
import math
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar

import jax
import numpy as np

from frugalrl import errors
from frugalrl.cluster import fleet
from frugalrl.compute import memory
from frugalrl.compute.stopping import Stopper
from frugalrl.envs import Envs, Step
from frugalrl.errors import UsageError, warn
from frugalrl.flags import ActorArgs, RunArgs, flag, spelled
from frugalrl.logs import timing, tracking, video
from frugalrl.logs.terminal import Display, say
from frugalrl.run import evaluation
from frugalrl.run.collecting import Actors, LocalActor, MakeActor, Round
from frugalrl.run.threads import Crew
from frugalrl.storage import files, folder, trees
from frugalrl.storage.folder import RunFolder
from frugalrl.storage.saving import Saver

MIN_AUTOMATIC_EVAL_INTERVAL = 100_000
PROFILED_UPDATES = 50
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

StateT = TypeVar("StateT")
ResultT = TypeVar("ResultT")


@dataclass
class _Progress:
    """The run's own part of a checkpoint."""

    step: int = 0
    updates: int = 0
    restarts: int = 0
    unpaid_steps: int = 0  # of free actors
    loss_sums: dict[str, list[float]] = field(
        default_factory=dict
    )  # and counts, since the last row
    best_score: float | None = None
    evaluated_at: int = 0
    evaluation_steps: int = 0  # that the last one took
    seconds: dict[str, float] = field(default_factory=dict)  # the time table, up to this process
    learning_steps: int = 0  # outside warm-ups, likewise
    envs: Any = None


class _NothingToDo(BaseException):
    """Leaves the script's `with` block, and goes no further."""


class Run:
    """Wraps a script's loop. Each round calls `keep_going`, `record` and `evaluate_if_due`.

    A script that calls `restore` before its loop has checkpoints, and continues where it stopped.
    One whose workers have environments of their own gives them all.
    """

    actor_rank = 0.0  # in a Ray actor's stand-in for the run, from 0 for the first to 1

    def __init__(self, args: RunArgs, envs: Envs, *more_envs: Envs) -> None:
        self.step = 0  # agent steps, summed over all environments
        self._args, self._envs, self._all_envs = args, envs, [envs, *more_envs]
        self._progress = _Progress()
        self._clock = timing.Clock()
        self._crew = Crew(self._clock)
        self._stopper = Stopper(args.max_seconds)
        self._closing = ExitStack()
        self._folder: RunFolder | None = None
        self._saver: Saver | None = None
        self._fleet: fleet.Fleet | None = None
        self._saved_at: tuple[int, int] | None = None  # step and evaluated_at of the checkpoint
        self._is_open = self._was_finished = self._evaluation_cut_short = False
        self._state: Any = None
        self._model: Any = None

        self._running_updates: Sequence[Mapping[str, Any]] = []
        self._warm_up: tuple[int, dict[str, float]] | None = None  # step and clock at its end
        self._profiler = ExitStack()
        self._profile_until = math.inf

    def __enter__(self) -> Self:
        if self._args.capture_video:
            video.check_rendering(self._envs)
        if self._args.track:
            tracking.check_wandb_login()
        self._closing.enter_context(self._stopper)
        self._closing.enter_context(timing.on_clock(self._clock))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        with self._closing:
            self._crew.close()
            if self._is_open:
                self._close(error)
        if self._stopper.signal is not None and error is None:
            raise SystemExit(128 + self._stopper.signal)
        return isinstance(error, _NothingToDo)

    @property
    def dir(self) -> Path:
        """The run's folder. A script that calls `restore` may use it from then on."""
        self._need_folder()
        assert self._folder
        return self._folder.path

    @property
    def updates(self) -> int:
        return self._progress.updates

    @property
    def paid_steps(self) -> int:
        """The steps that earn updates: all, but for those by which free actors ran ahead."""
        return self.step - self._progress.unpaid_steps

    def timed(self, phase: str) -> AbstractContextManager[None]:
        """Charge the time in this block to a row of the time table."""
        return timing.timed(phase)

    def plan_memory(
        self, lower_update: memory.LowerUpdate, make_replay: memory.MakeReplay | None = None
    ) -> None:
        """Refuse a run that cannot fit. Call it before making the state and the replay."""
        args, run_folder = self._args, self._find_folder(resumable=True)
        if run_folder.is_finished() and not args.dry_run:
            return
        planner = memory.Planner(run_folder.path, lower_update, make_replay)
        plan = memory.newest_plan[:] = planner.plan(args, self._envs)
        if args.dry_run:
            self._show_settings(run_folder)
            say(planner.table(plan))
        planner.refuse_unless_it_fits(args, self._envs, plan)
        if warning := planner.warn_of_older_saves(args, plan):
            warn(warning)
        if args.dry_run:
            raise _NothingToDo

    def restore(self, state: StateT, **stores: Any) -> StateT:
        """The state to go on from: the checkpoint's, or else this one. Stores load in place.

        A store has `save(path)` and `load(path)`. Of any other object, the attributes that are
        arrays, numbers or NumPy generators are kept. A list holds several stores.
        """
        if self._is_open:
            raise RuntimeError("call run.restore once, before run.dir and the loop")
        run_folder = self._find_folder(resumable=True)
        path, is_finished = run_folder.path, run_folder.is_finished()
        if self._args.dry_run:
            self._open()
        saver = Saver(path, self._args, state, stores)
        state, saved = saver.load(state)
        if saved:
            self._progress = _Progress(**saved)
            self.step = self._progress.step

        if is_finished and self._args.resume_from is None and (self._finished() or not saved):
            self._was_finished = True
            say(
                f"This run is already finished: {path}\nTo extend it, give that folder as "
                "--run-dir with a larger --total-timesteps. To repeat it, use another --exp-name."
            )
            if not saved:
                raise _NothingToDo
            return state
        if (path / folder.METRICS).exists() and not (path / folder.CHECKPOINTS).exists():
            raise UsageError(
                f"the run in {path} has no checkpoints, so it cannot be continued. "
                "Choose another --run-dir or --exp-name."
            )
        if saved:
            self._saved_at = (self.step, self._progress.evaluated_at)
        if self.step:
            snapshots = self._progress.envs if self._all_envs[1:] else [self._progress.envs]
            for envs, snapshot in zip(self._all_envs, snapshots, strict=True):
                envs.restart(snapshot, self.step)
            self._progress.restarts += 1
        self._saver = saver
        self._open()
        return state

    def actors(self, actor: Any, make_actor: MakeActor, replay: Any, model: Any) -> Actors:
        """What fills the replay: `actor`, or with --num-actors those of `make_actor`, on Ray.

        An actor has `collect(model, step)`, which returns a `Step`. Call this after `restore`.
        """
        self._need_folder()
        if not self._wants_ray():
            return LocalActor(actor, replay, self)
        self._fleet = fleet.Fleet(self._args, self, self._envs.num_envs, make_actor, replay, model)
        return self._fleet

    def keep_going(self, state: Any) -> bool:
        """Saves a checkpoint when one is due. The last state is saved as the run closes."""
        self._need_folder()
        self._state = state
        if self._finished() or self._stopper.is_told():
            return False
        if self._saver and self._saver.is_due():
            self._save()
        return self._fleet is None or self._fleet.wait(self._stopper.is_told)

    def in_threads(self, jobs: Sequence[Callable[[], ResultT]], steps: int) -> Iterator[ResultT]:
        """Repeat each job in a thread of its own, and give their results to `record`.

        A job takes `steps` steps. This ends, with all threads at rest, when it is time to
        evaluate, save or stop.
        """

        def may_start(running: int) -> bool:
            is_due = self._saver is not None and self._saver.is_due()
            until = min(self._next_evaluation(), self._args.total_timesteps)
            return self.step + running * steps < until and not (is_due or self._stopper.is_told())

        return self._crew.rounds(jobs, may_start)

    def record(
        self,
        step: Step | list[Step] | Round,
        losses: Sequence[Mapping[str, Any]] = (),
        gauges: Mapping[str, float] | None = None,
        updates: int | None = None,
    ) -> None:
        """Count a step of all environments, or a list of such steps, and log what is due.

        `losses` has a dict for each update just started; they are averaged over a log interval.
        They are read one call later, so that the device need not finish them now. Give `updates`
        if each dict stands for several.
        """
        self._need_folder()
        taken = step if isinstance(step, Round) else Round.of(step)
        episodes, previous_step = taken.episodes, self.step
        self.step += taken.steps
        self._progress.unpaid_steps += taken.unpaid_steps
        for episode in episodes:
            score, length = episode.score, episode.length
            self._log({"charts/episodic_return": score, "charts/episodic_length": length})
        self._collect_losses()
        self._running_updates = losses
        self._progress.updates += len(losses) if updates is None else updates
        if losses and self._warm_up is None:
            self._end_warm_up()
        if self.updates >= self._profile_until:
            self._collect_losses()
            self._profiler.close()
            self._profile_until = math.inf
        if self._finished():  # there is no later call
            self._collect_losses()
        interval = self._args.log_interval
        if self.step // interval > previous_step // interval or self._finished():
            self._log_interval(gauges or {})
        self._display.advance(self.step, [episode.score for episode in episodes])

    def evaluate_if_due(self, policy: evaluation.Policy, model: Any) -> None:
        """Play `policy(model, obs, key)` when it is time to, and keep the best model."""
        self._model, args, progress = model, self._args, self._progress
        if self._was_finished or self.step == progress.evaluated_at:
            return
        if (due := self._next_evaluation()) < math.inf:
            if self._finished() or self.step >= due:
                self._evaluate(policy)
        elif self._finished() and args.capture_video:
            self._play(policy, 1)

    def _next_evaluation(self) -> float:
        args, progress = self._args, self._progress
        if args.eval_interval == 0 or args.eval_episodes == 0:
            return math.inf
        if args.eval_interval:
            return (progress.evaluated_at // args.eval_interval + 1) * args.eval_interval
        # An evaluation step costs no more than a training step, so ten times as many of those
        # keep its share under a tenth.
        gap = max(MIN_AUTOMATIC_EVAL_INTERVAL, 10 * progress.evaluation_steps)
        return progress.evaluated_at + gap

    def _finished(self) -> bool:
        return self.step >= self._args.total_timesteps

    def _wants_ray(self) -> bool:
        has_actors = isinstance(self._args, ActorArgs) and self._args.num_actors > 0
        return has_actors and not self._was_finished

    def _find_folder(self, resumable: bool) -> RunFolder:
        if self._folder and not resumable:
            raise RuntimeError("after run.plan_memory, call run.restore before anything else")
        if self._folder is None:
            self._folder = RunFolder(self._args, resumable)
            self._closing.callback(self._folder.release)
        return self._folder

    def _need_folder(self) -> None:
        """A script that never calls `restore` gets a new folder at its first use of one."""
        if not (self._is_open or self._was_finished):
            self._find_folder(resumable=False)
            self._open()

    def _show_settings(self, run_folder: RunFolder) -> None:
        say("\n".join(f"{flag(name)} {spelled(value)}" for name, value in vars(self._args).items()))
        say(f"\nRun folder: {run_folder.path}{' (holds this run)' if run_folder.earlier else ''}")
        say(f"Device: {jax.devices()[0].device_kind}\nEnvironment: {self._protocol()}")

    def _protocol(self) -> str:
        return f"{self._envs.protocol}; time limit {self._envs.time_limit or 'none'}"

    def _open(self) -> None:
        assert self._folder
        args, run_folder = self._args, self._folder
        if args.dry_run:
            self._show_settings(run_folder)
            say("This script does not call run.plan_memory, so there is no memory plan.")
            raise _NothingToDo
        if self._wants_ray():
            self._closing.enter_context(fleet.connected(args, self._envs.num_envs))
        described = run_folder.create(self._protocol())
        if self._saver:
            self._saver.go_on()
        self._tracker = tracking.Tracker(run_folder.path, self.step)
        try:
            if args.track:
                self._tracker.start_wandb(args, described, is_new=not run_folder.earlier)
        except UsageError:
            self._tracker.close(exit_code=1)
            run_folder.undo_create()
            raise
        self._is_open = True
        self._last_log = (self.step, self._clock.seconds())

        say(f"Run folder: {run_folder.path}\nDevice: {jax.devices()[0].device_kind}")
        say(f"Environment: {self._protocol()}")
        if self._saver and (hint := run_folder.hint_at_older_script()):
            say(hint)
        if self.step:
            say(f"Resuming from step {self.step:,}.")
            self._log({"charts/restarts": self._progress.restarts})
        elif run_folder.earlier and not self._saved_at:
            say("This run stopped before its first checkpoint, so it starts again.")
        if args.resume_from is not None:
            say("If it stops again, leave out --resume-from to go on from the newest checkpoint.")
        self._display = Display(args.total_timesteps, self.step)

    def _log(self, metrics: Mapping[str, float]) -> None:
        wall_time = sum(self._progress.seconds.values()) + self._clock.elapsed()
        self._tracker.log(self.step, wall_time, metrics)

    def _collect_losses(self) -> None:
        running, self._running_updates = self._running_updates, []
        if not running:
            return
        with self.timed("updates"):
            for losses in jax.device_get(running):  # all transfers start before any is awaited
                for name, value in losses.items():
                    if not math.isfinite(value := float(value)):
                        raise errors.not_finite(f"{name} is {value} at step {self.step:,}")
                    total, count = self._progress.loss_sums.get(name, (0, 0))
                    self._progress.loss_sums[name] = [total + value, count + 1]

    def _end_warm_up(self) -> None:
        with self.timed("updates"):  # the first update has then been compiled and run
            jax.block_until_ready(self._running_updates)
        if self._args.profile:
            self._profiler.enter_context(jax.profiler.trace(self.dir / "profile"))
            self._profile_until = self.updates + PROFILED_UPDATES
        self._warm_up = (self.step, self._clock.seconds())

    def _log_interval(self, gauges: Mapping[str, float]) -> None:
        last_step, last_clock = self._last_log
        seconds = self._clock.seconds(since=last_clock)
        self._last_log = (self.step, self._clock.seconds())
        row = {"charts/SPS": (self.step - last_step) / sum(seconds.values()), **gauges}
        row |= self._fleet.take_metrics() if self._fleet else {}
        row |= {name: total / count for name, (total, count) in self._progress.loss_sums.items()}
        row |= {f"time/{phase}": round(share, 4) for phase, share in timing.shares(seconds).items()}
        self._progress.loss_sums.clear()
        self._log(row)

    def _play(self, policy: evaluation.Policy, count: int) -> list[evaluation.Episode]:
        self._collect_losses()
        film = self.dir / "videos" / f"step-{self.step}.mp4" if self._args.capture_video else None
        seed = (self._args.seed, evaluation.DURING_TRAINING, self.step)
        with self.timed("evaluation"), timing.on_clock(None):
            episodes = evaluation.play(
                self._envs, policy, self._model, count, seed, film, self._stopper.is_told
            )
            if film and episodes:
                self._tracker.log_video(self.step, film)
        self._evaluation_cut_short = not episodes
        if episodes:
            self._progress.evaluated_at = self.step
        return episodes

    def _evaluate(self, policy: evaluation.Policy) -> None:
        if not (episodes := self._play(policy, self._args.eval_episodes)):
            return
        score = float(np.mean([episode.score for episode in episodes]))
        lengths = [episode.length for episode in episodes]
        self._log({"eval/episodic_return": score, "eval/episodic_length": float(np.mean(lengths))})
        say(f"Evaluation at step {self.step:,}: {score:.1f}")
        # Every environment is stepped until the longest game ends.
        self._progress.evaluation_steps = len(lengths) * max(lengths)
        if self._progress.best_score is None or score >= self._progress.best_score:
            self._save_model(folder.BEST_MODEL)
            self._progress.best_score = score

    def _save_model(self, name: str) -> None:
        with self.timed("saving"):
            if self._saver and (broken := self._saver.broken_in(self._model)):
                raise errors.not_finite(f"the model's {broken} is not finite at step {self.step:,}")
            trees.save(self.dir / name, self._model)

    def _save(self) -> None:
        position = (self.step, self._progress.evaluated_at)
        if self._saver is None or position == self._saved_at:
            return
        self._collect_losses()
        with self.timed("saving"):
            self._tracker.flush()
            snapshots = [envs.snapshot() for envs in self._all_envs]
            envs = snapshots if snapshots[1:] else snapshots[0]
            progress = {"step": self.step, "envs": envs, **self._totals()}
            self._saver.save(self._state, self.step, asdict(self._progress) | progress)
        self._saved_at = position

    def _totals(self) -> dict[str, Any]:
        """The time table and the steps of learning, over this process and those before it."""
        first_step, warm_up = self._warm_up or (self.step, self._clock.seconds())
        seconds = self._clock.seconds(since=warm_up) | {"warm-up": sum(warm_up.values())}
        for phase, earlier in self._progress.seconds.items():
            seconds[phase] = seconds.get(phase, 0) + earlier
        steps = self._progress.learning_steps + self.step - first_step
        return {"seconds": seconds, "learning_steps": steps}

    def _close(self, error: BaseException | None) -> None:
        try:
            self._profiler.close()
            self._display.close(self.step)
            if error is None:
                self._wrap_up()
        except BaseException as late_error:
            error = late_error
            raise
        finally:
            if error is not None:
                self._report(error)
            self._tracker.close(exit_code=int(error is not None))

    def _wrap_up(self) -> None:
        self._collect_losses()
        if self._model is not None:
            if self._progress.best_score is None:  # never evaluated, so the last stands as the best
                self._save_model(folder.BEST_MODEL)
            if self._args.save_model:
                self._save_model(folder.FINAL_MODEL)
        self._save()
        finished = self._finished() and not self._evaluation_cut_short
        seconds = self._write_summary(finished, trees.digest(self._state))
        say(timing.table(seconds))
        say(timing.advice(seconds, self._args))
        if self._args.profile and self._warm_up is None:
            say("--profile wrote nothing: the run ended before its first update.")
        say(f"{'Finished' if finished else 'Stopped'}: {self.dir}")
        if self._saver and not finished:
            say("Repeat the command to continue.")

    def _report(self, error: BaseException) -> None:
        """No checkpoint and no digest: in mid-round the state may be broken, or donated."""
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            errors.explain(error, f"no room to write in {self.dir} ({error.strerror})")
        if self._saved_at:
            step = self._saved_at[0]
            error.add_note(f"The checkpoint of step {step:,} is whole; the run resumes from it.")
        with suppress(OSError):
            self._write_summary(finished=False, digest=None)
            files.write(
                self.dir / folder.ERROR, "".join(traceback.format_exception(error)).encode()
            )

    def _write_summary(self, finished: bool, digest: str | None) -> dict[str, float]:
        totals = self._totals()
        seconds = totals["seconds"]
        idle = seconds["evaluation"] + seconds["saving"] + seconds["warm-up"]
        summary = {
            "global_step": self.step,
            "updates": self.updates,
            "finished": finished,
            "steps_per_second": totals["learning_steps"] / max(sum(seconds.values()) - idle, 1e-9),
            "state_digest": digest,
            "best_eval_return": self._progress.best_score,
            "seconds": seconds,
        }
        files.write_json(self.dir / folder.SUMMARY, summary)
        return seconds
