"""The real wandb, offline."""

import json
import os
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL

import psutil
import pytest
import sign_script
import tiny_envs
from helpers import (
    ENVIRONMENT,
    command,
    parse,
    rows,
    run_main,
    start,
    summary,
    video_frames,
    wait_for,
    wandb_records,
    wandb_rows,
)
from trained import SMALL

import frugalrl

SCRIPT = [sign_script.__file__]
BANDIT = "--env-id tiny_envs:Bandit-v0 --num-envs 8 --track --run-dir run"


def test_wandb_gets_config_metrics_videos_and_code():
    flags = "--env-id tiny_envs:Catch-v0 --num-envs 8 --total-timesteps 400"
    command(f"{flags} --track --capture-video --run-dir run", program=SCRIPT)
    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    records = list(wandb_records(log))
    sent = wandb_rows(log)
    assert sent == rows("run", "global_step")
    assert len(sent) == 96 + 2
    config = {item.key: item.value_json for record in records for item in record.run.config.update}
    assert json.loads(config["env_id"]) == "tiny_envs:Catch-v0"
    assert any(record.metric.step_metric == "global_step" for record in records)
    artifacts = {r.artifact.type: r.artifact for r in records if r.HasField("artifact")}
    code = {"sign_script.py", "imported_code/tiny_envs.py"}
    assert {file.path for file in artifacts["code"].manifest.contents} == code
    assert "best" in artifacts["model"].aliases
    for file in artifacts["model"].manifest.contents:
        Path("download", file.path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file.local_path, Path("download", file.path))
    best = Path("run/best_model.npz").read_bytes()
    assert Path("download/best_model.npz").read_bytes() == best
    assert frugalrl.load("download").act([tiny_envs.Catch().reset()[0]]).shape == (1,)
    (video,) = log.parent.glob("files/media/videos/*.mp4")
    assert len(video_frames(video)) == 4


def test_going_back_keeps_one_wandb_run_and_drops_no_row():
    command(f"{BANDIT} --total-timesteps 160 --checkpoint-seconds 0", program=SCRIPT)
    command(f"{BANDIT} --total-timesteps 160 --resume-from 136", program=SCRIPT)
    first, second = sorted(Path("run/wandb").glob("offline-run-*/*.wandb"))
    ids = {r.run.run_id for log in (first, second) for r in wandb_records(log) if r.HasField("run")}
    assert ids == {json.loads(Path("run/config.json").read_text())["wandb_id"]}
    runs = [next(r.run for r in wandb_records(x) if r.HasField("run")) for x in (first, second)]
    assert [bool(run.resume) for run in runs] == [False, True]
    sent = wandb_rows(second)
    assert (sent[0]["global_step"], sent[-1]["global_step"]) == (136, 160)
    assert sent == rows("run", "global_step")[-len(sent) :]
    # wandb drops a row whose own step is lower than the last, so it must never be given one.
    assert max(record.history.step.num for record in wandb_records(second)) < 136


def test_training_goes_on_when_the_wandb_service_dies():
    with start(f"{BANDIT} --total-timesteps 8000", SCRIPT) as process:
        metrics = Path("run/metrics.jsonl")
        wait_for(lambda: metrics.exists() and metrics.stat().st_size, process)
        (service,) = [p for p in psutil.Process(process.pid).children() if "wandb" in p.name()]
        service.kill()
        _, stderr = process.communicate(timeout=120)
    assert process.returncode == 0
    assert stderr.count("warning: wandb failed") == 1
    assert "Traceback" not in stderr
    assert summary("run")["finished"]
    assert len(rows("run", "charts/episodic_return")) == 8000


def test_tracking_with_no_login_exits_2_and_writes_nothing(tmp_path):
    env = {
        name: value
        for name, value in (os.environ | ENVIRONMENT).items()
        if name not in ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE")
    }
    env |= {"NETRC": str(tmp_path / "absent")}
    _, stderr = command(BANDIT, expect=2, env=env, stdin=DEVNULL, program=SCRIPT)
    assert "wandb login" in stderr
    assert "Traceback" not in stderr
    assert not Path("run").exists()


def as_the_agent_passes(config):
    from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

    return create_sweep_command_args({"args": {k: {"value": v} for k, v in config.items()}})["args"]


def test_a_run_that_is_told_to_stop_is_marked_as_preempted_and_resumes_when_queued_again():
    flags = "--env-id user_envs:Sign --log-info a b --env-wrappers user_envs:doubled --track"
    with start(f"{flags} --total-timesteps 1e9", SCRIPT) as process:
        wait_for(
            lambda: any(x.stat().st_size for x in Path().glob("runs/*/metrics.jsonl")), process
        )
        process.terminate()
        process.communicate(timeout=120)
    (log,) = Path("runs").glob("*/wandb/offline-run-*/*.wandb")
    records = list(wandb_records(log))
    assert any(record.HasField("preempting") for record in records)
    assert [record.exit.exit_code for record in records if record.HasField("exit")] == [143]

    items = [item for record in records for item in record.run.config.update]
    words = as_the_agent_passes({x.key: json.loads(x.value_json) for x in items if x.key[0] != "_"})
    assert {"--preset=None", "--evaluate=None", "--log_info=['a', 'b']"} <= set(words)
    run_main(sign_script, shlex.join([*words, "--max-seconds=1e-9", "--no-track"]))
    (run,) = Path("runs").iterdir()
    assert len(rows(run, "charts/restarts")) == 1


@pytest.mark.parametrize("script", SMALL, ids=lambda script: script.__name__)
def test_a_whole_config_is_read_back_as_it_was(script):
    for preset in [None, *script.PRESETS]:
        args = script.Args(preset=preset)
        args = replace(args, env_kwargs=(*args.env_kwargs, "sizes=[1,2]", "name='a b'"))
        words = as_the_agent_passes(json.loads(json.dumps(vars(args))))
        assert vars(parse(shlex.join(words), script)) == vars(args)
