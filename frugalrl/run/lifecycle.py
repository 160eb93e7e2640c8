"""A run from its folder to its summary: how it opens, resumes, saves and closes."""

import signal
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import asdict, replace
from typing import Any, Self, cast

import jax

from frugalrl import credentials, errors
from frugalrl.compute.stopping import Stopper
from frugalrl.envs import Envs, Episode, faults
from frugalrl.errors import UsageError
from frugalrl.flags import AlgorithmArgs, flag, spelled, stored_settings
from frugalrl.logs import timing, tracking
from frugalrl.logs.output import forgiving_output
from frugalrl.logs.recorder import Recorder
from frugalrl.logs.speed import Speedometer
from frugalrl.logs.terminal import say
from frugalrl.run import evaluation
from frugalrl.run.evaluator import Evaluator
from frugalrl.run.in_flight import ActionRecord, Objects
from frugalrl.storage import code, files, folder, inheriting, inputs, trees, trust
from frugalrl.storage.folder import RunFolder
from frugalrl.storage.progress import Progress
from frugalrl.storage.saving import Saver


class NothingToDo(BaseException):
    """Leaves the script's `with` block, and goes no further."""


class Lifecycle:
    """Nothing is written before `open`, so a run that is refused leaves no trace."""

    recorder: Recorder  # these three are there once it is open
    evaluator: Evaluator
    _speedometer: Speedometer

    def __init__(self, args: AlgorithmArgs, all_envs: Sequence[Envs]) -> None:
        self.args, self.all_envs = args, all_envs
        self.progress = Progress()
        self.clock = timing.Clock()
        self.stopper = Stopper(args.max_seconds)
        self.state: Any = None  # the newest that the script has handed over
        self.metric_sources: list[Callable[[], Mapping[str, float]]] = []  # asked for each row
        self._record: ActionRecord | None = None  # with neither, a resume starts new episodes
        self._objects: Objects | None = None
        self._of_resuming: str | None = None  # what the user should know before training
        self.is_open = self.was_finished = self.episodes_go_on = False
        self._closing = ExitStack()
        self._saved: tuple[Any, ...] | None = None  # the position of the newest checkpoint

    def __enter__(self) -> Self:
        if self.args.capture_video:
            evaluation.check_rendering(self.all_envs[0])
        if self.args.track:
            tracking.check_wandb_login()
        self.folder = RunFolder(self.args)
        self._closing.callback(self.folder.release)
        self.saver = Saver(self.folder.path, self.args)
        self._closing.enter_context(self.stopper)
        self._closing.enter_context(forgiving_output())
        self._closing.enter_context(timing.on_clock(self.clock))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        with self._closing:
            if self.is_open:
                self._close(None if errors.is_good_exit(error) else error)
        if self.stopper.signal is not None and (error is None or faults.is_marked(error)):
            if error is not None:  # it hung, or the signal ended its simulator too
                notes = getattr(error, "__notes__", [])
                errors.warn(". ".join([str(errors.explanation(error)), *notes]))
            raise SystemExit(128 + self.stopper.signal)
        return isinstance(error, NothingToDo)

    @property
    def is_at_end(self) -> bool:
        return self.progress.has_reached(self.args.total_timesteps)

    def keep_environments(self, are_stepped_here: bool) -> None:
        """Have the checkpoints hold them."""
        args, saver, all_envs = self.args, self.saver, cast(Any, self.all_envs)
        is_users = all_envs[0].is_users
        if are_stepped_here and (args.rebuild_envs or not is_users):
            self._record = ActionRecord(all_envs, args.rebuild_seconds)
            saver.add_store(ActionRecord.NAME, self._record)
        if is_users:
            self._objects = Objects(all_envs, is_wanted=are_stepped_here and not self._record)
            saver.add_store(Objects.NAME, self._objects)
            why = self._objects.obstacle if are_stepped_here else "Ray's actors hold it"
            if why:
                self._of_resuming = credentials.hidden(
                    f"The environment cannot be saved ({why}), so a resume will make it anew and "
                    "start new episodes."
                )
        if args.dry_run and self._of_resuming:
            say(self._of_resuming)

    def resume(self) -> bool:
        """Go to the newest whole checkpoint, if there is one. Returns whether there is."""
        run_folder = self.folder
        path = run_folder.path
        if saved := self.saver.choose():
            self.progress = Progress(**saved)
            self._saved = self._position()

        changed = run_folder.changed_code()
        is_done = run_folder.is_finished() and (self.is_at_end or not saved)
        if is_done and self.args.resume_from is None:
            self.was_finished = True
            say(
                f"This run is already finished: {path}\nTo extend it, give that folder as "
                "--run-dir with a larger --total-timesteps. To repeat it, use another --exp-name."
            )
            if changed:
                errors.warn(
                    f"{code.have_changed(changed)} since then, so its results are those of the "
                    "earlier code. To train today's, choose another --run-dir."
                )
        elif not saved and folder.had_checkpoints(path):
            raise UsageError(
                f"the run in {path} has no checkpoints, so it cannot be continued. "
                "Nothing was changed. Choose another --run-dir or --exp-name."
            )
        elif self.progress.step:
            data = inputs.changed((run_folder.earlier or {}).get("inputs", {}))
            if edited := [name for name in changed if name not in data]:
                say(f"{code.have_changed(edited)}. The run goes on with the new code.")
            # A saved environment would hold the old data.
            if data := [name for name in data if not name.startswith(str(self.args.init_from))]:
                say(f"{code.have_changed(data)}. The run goes on with the new data.")
            self._resume_environments(is_wanted=self.args.rebuild_seconds > 0 and not data)
            self.progress.restarts += 1
        return bool(saved)

    def first_state(self, state: Any) -> Any:
        """Of a run with no checkpoint: with what --init-from brings."""
        if source := self.args.init_from:
            state, report, statistics = inheriting.inherit(source, state)
            for envs in self.all_envs:
                envs.set_statistics(statistics)
            say(report)
        return state

    def show_settings(self) -> None:
        run_folder = self.folder
        settings = stored_settings(self.args)
        say("\n".join(f"{flag(name)} {spelled(value)}" for name, value in settings.items()))
        say(f"\nRun folder: {run_folder.path}{' (holds this run)' if run_folder.earlier else ''}")
        say(f"Device: {_device()}\nEnvironment: {self._protocol()}")

    def open(self, connection: AbstractContextManager[None] | None = None) -> None:
        """Make the folder and start the logs. The `connection` lasts until the run closes."""
        args, progress, run_folder = self.args, self.progress, self.folder
        self._closing.enter_context(connection or nullcontext())
        described = run_folder.create(self._protocol(), _device())
        self.saver.go_on()
        tracker = tracking.Tracker(run_folder.path, progress.step)
        try:
            if args.track:
                tracker.start_wandb(args, described, is_new=not run_folder.earlier)
        except UsageError:
            tracker.close(exit_code=1)
            run_folder.undo_create()
            raise

        say(f"Run folder: {run_folder.path}\nDevice: {_device()}")
        say(f"Environment: {self._protocol()}")
        if self._of_resuming:
            say(self._of_resuming)
        if not trust.key():
            errors.warn(
                f"{trust.key_file()} cannot be written, so this run will not be known as yours. "
                f"Set {trust.KEY_VARIABLE} to a secret of your own, or use --trust-code later."
            )
        if progress.step:
            say(f"Resuming from step {progress.step:,}.")
        elif run_folder.earlier and not self._saved:
            say("This run stopped before its first checkpoint, so it starts again.")
        if args.resume_from is not None:
            say("If it stops again, leave out --resume-from to go on from the newest checkpoint.")

        self.recorder = Recorder(args, progress, self.clock, tracker)
        profile = run_folder.path / "profile" if args.profile else None
        self._speedometer = Speedometer(progress, self.clock, profile)
        self.evaluator = Evaluator(
            args,
            progress,
            run_dir=run_folder.path,
            code=code.of_run(run_folder.path, described).fingerprints(),
            envs=self.all_envs[0],
            recorder=self.recorder,
            stopper=self.stopper,
            broken_in=self.saver.broken_in,
        )
        self.is_open = True
        self.stopper.start_training()
        if progress.step:
            self.recorder.write({"charts/restarts": progress.restarts})

    def add_steps(self, steps: int, episodes: Sequence[Episode], unpaid_steps: int = 0) -> None:
        self.progress.step += steps
        self.progress.unpaid_steps += unpaid_steps
        self.recorder.add_episodes(episodes)

    def end_round(self, results: Any, waits: bool) -> None:
        """`results` are arrays that the round's updates compute. See `Recorder.end_round`."""
        self.stopper.has_progressed = True
        self._speedometer.end_round(results)
        self.recorder.end_round(waits, self._more_metrics)

    def keep_going(self) -> bool:
        """Saves a checkpoint when one is due. The last state is saved as the run closes."""
        if self.was_finished or self.is_at_end or self.stopper.is_told():
            return False
        if self.saver.is_due():
            self._save()
        return True

    def has_time_for(self, steps: int) -> bool:
        """Whether, with these steps still to come, it is not yet time to evaluate, save or stop."""
        until = min(self.evaluator.next_step(), self.args.total_timesteps)
        is_due = self.saver.is_due()
        return self.progress.step + steps < until and not (is_due or self.stopper.is_told())

    def _resume_environments(self, is_wanted: bool) -> None:
        saver = self.saver
        if is_wanted and self._record and saver.has_saved(ActionRecord.NAME):
            saver.load_store(ActionRecord.NAME)
            self.episodes_go_on = self._record.rebuild(self.stopper)
        if self._objects and saver.has_saved(Objects.NAME) and not self.episodes_go_on:
            saver.load_store(Objects.NAME)
            run_dir, trusted = self.folder.path, self.args.trust_code
            self.episodes_go_on = self._objects.restore(run_dir, is_wanted, trusted)
        if not self.episodes_go_on:
            say(f"New episodes start{'' if is_wanted else ', in new environments'}.")
            snapshots = self.progress.envs if self.all_envs[1:] else [self.progress.envs]
            for envs, snapshot in zip(self.all_envs, snapshots, strict=True):
                envs.restart(snapshot, self.progress.step)

    def _more_metrics(self) -> dict[str, float]:
        return {name: x for source in self.metric_sources for name, x in source().items()}

    def _protocol(self) -> str:
        envs = self.all_envs[0]
        return f"{envs.protocol}; time limit {envs.time_limit or 'none'}"

    def _position(self) -> tuple[Any, ...]:
        progress = self.progress
        return progress.step, progress.updates, progress.evaluated_at, progress.ended_early_of

    def _save(self) -> None:
        if self._position() == self._saved:
            return
        self.recorder.read_all()
        with timing.timed("saving"):
            self.recorder.tracker.flush()
            snapshots = [envs.snapshot() for envs in self.all_envs]
            seconds, learning_steps = self._speedometer.totals()
            progress = replace(
                self.progress,
                envs=snapshots if snapshots[1:] else snapshots[0],
                seconds=seconds,
                learning_steps=learning_steps,
            )
            self.folder.forget_outputs()
            self.saver.save(self.state, progress.step, asdict(progress))
        self._saved = self._position()

    def _close(self, error: BaseException | None) -> None:
        try:
            self._speedometer.close()
            self.recorder.close()
            if error is None:
                self._wrap_up()
            elif faults.is_marked(error) and self.progress.step:  # the run's own state is whole
                with suppress(Exception):  # the environment's error is the one to report
                    self._save()
        except BaseException as late_error:
            error = late_error
            raise
        finally:
            if error is not None:
                self._report(error)
            was_stopped = error is not None and faults.is_marked(error) and self.stopper.signal
            self._close_tracker(has_failed=error is not None and not was_stopped)

    def _close_tracker(self, has_failed: bool) -> None:
        tracker, number = self.recorder.tracker, self.stopper.signal
        if has_failed:
            tracker.close(exit_code=1)
        elif number is None:
            tracker.log_best_model(self.progress.step, self.progress.best_score)
            tracker.close(exit_code=0)
        else:  # the machine may be about to go, so there is no time for an upload
            tracker.close(exit_code=128 + number, is_preempted=number == signal.SIGTERM)

    def _wrap_up(self) -> None:
        self.recorder.read_all()
        self.evaluator.save_last_model()
        self._save()
        finished = self.is_at_end and not self.evaluator.was_cut_short
        self._write_summary(finished, trees.digest(self.state))
        seconds, _ = self._speedometer.totals()
        say(timing.table(seconds))
        say(timing.advice(seconds, self.args, self.all_envs[0].backend))
        if self.args.profile and not self._speedometer.is_warm:
            say("--profile wrote nothing: the run ended before its first update.")
        say(f"{'Finished' if finished else 'Stopped'}: {self.folder.path}")
        if not finished:
            say("Repeat the command to continue.")

    def _report(self, error: BaseException) -> None:
        """No digest: in mid-round the state may be broken, or donated."""
        path = self.folder.path
        if isinstance(error, OSError) and error.errno in errors.NO_ROOM:
            errors.explain(error, f"no room to write in {path} ({error.strerror})")
        if isinstance(error, RuntimeError | ValueError) and "deleted" in str(error):
            error.add_note(
                "An update takes the memory of the state that it is given. To keep a part of that "
                "state, make it a field of State, or copy it with jax.tree.map(jnp.copy, part)."
            )
        if self._saved:
            step = self._saved[0]
            error.add_note(f"The checkpoint of step {step:,} is whole; the run resumes from it.")
        if faults.is_marked(error) and self._objects and self.progress.restarts:
            error.add_note("If the saved environment is the cause, add --rebuild-seconds 0.")
        with suppress(OSError):
            self._write_summary(finished=False, digest=None)
            trace = credentials.hidden("".join(traceback.format_exception(error)))
            files.write(path / folder.ERROR, trace.encode())

    def _write_summary(self, finished: bool, digest: str | None) -> None:
        summary = {
            "global_step": self.progress.step,
            "updates": self.progress.updates,
            "finished": finished,
            "ended_early_of": self.progress.ended_early_of,
            "steps_per_second": self._speedometer.steps_per_second(),
            "state_digest": digest,
            "best_eval_return": self.progress.best_score,
            "seconds": self._speedometer.totals()[0],
        }
        files.write_json(self.folder.path / folder.SUMMARY, summary)


def _device() -> str:
    return jax.devices()[0].device_kind
