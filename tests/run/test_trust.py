"""A stranger's folder runs no code, and the user's secrets stay theirs."""

import json
import pickle
import shutil
import stat
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import sign_script
from helpers import (
    ENVIRONMENT,
    ROOT,
    checkpoints,
    column,
    command,
    contents,
    edited_copy,
    run_main,
    run_script,
    stopped_at,
    summary,
    wandb_records,
)
from living_envs import noted
from sign_runs import train, train_until

import dqn_atari as dqn
import frugalrl
import report
from frugalrl import UsageError, credentials, sweep, trust

pytestmark = pytest.mark.usefixtures("without_figures")

SIGN_SCRIPT = [sign_script.__file__]
SHORT = "--eval-episodes 0 --total-timesteps 80"
MARK = "open('ran', 'w').close()\n"
SECRET = "sk-4f9a7c21e0"


@pytest.fixture(autouse=True)
def with_own_modules(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    monkeypatch.setattr(credentials, "known", {})
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    yield
    sys.modules.pop("theirs", None)


@contextmanager
def as_a_stranger():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(Path("their-home").resolve()))
        yield
    Path("ran").unlink(missing_ok=True)
    sys.modules.pop("theirs", None)


def marking_script():
    return edited_copy(sign_script.__file__, ("ALGORITHM = ", f"{MARK}ALGORITHM = "))


def marking_module():
    Path("theirs.py").write_text(f"from living_envs import Sign, normalized\n{MARK}")


def change_config(run, **changes):
    path = Path(run, "config.json")
    described = json.loads(path.read_text())
    described["settings"] |= changes.pop("settings", {})
    path.write_text(json.dumps(described | changes))


def wait_until_a_copy_is_newer_than_the_run():
    """An unsigned run's files count as its own until 0.1 s after it has started."""
    time.sleep(0.2)


def refused(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_main(sign_script, flags)
    return "--trust-code" in capsys.readouterr().err and not Path("ran").exists()


def test_a_strangers_script_runs_only_when_trusted(capsys):
    with as_a_stranger():
        run_script(marking_script(), f"--env-id CartPole-v1 {SHORT} --run-dir run")
    with pytest.raises(UsageError, match=r"mine\.py would be run.*trust_code=True"):
        frugalrl.load("run")
    report.main(["run", "--eval-episodes", "1"])
    assert "--trust-code" in Path("report/report.html").read_text()
    frugalrl.load("run", script=sign_script.__file__)
    run_main(sign_script, "--evaluate run")
    run_main(sign_script, "--run-dir run --total-timesteps 88")
    with pytest.raises(UsageError, match="trust_code"):  # going on has not made its script ours
        frugalrl.load(shutil.copy(checkpoints("run")[1].path / "best_model.npz", "run/old.npz"))
    assert not Path("ran").exists()

    frugalrl.load("run/old.npz", trust_code=True)
    assert Path("ran").exists()


@pytest.mark.parametrize(
    "names", ["--env-id theirs:Sign", "--env-id CartPole-v1 --env-wrappers theirs:normalized"]
)
def test_what_a_strangers_config_names_runs_only_when_trusted_or_typed(names, capsys):
    marking_module()
    with as_a_stranger():
        train(f"{names} {SHORT}")
    change_config("run", settings={"trust_code": True})
    assert refused("--evaluate run", capsys)
    assert refused("--evaluate run --export policy.onnx", capsys)
    assert refused("--run-dir run --total-timesteps 88", capsys)
    for script in (None, sign_script.__file__):
        with pytest.raises(UsageError, match="names the code theirs:"):
            frugalrl.load("run", script=script)
    assert not Path("ran").exists()

    run_main(sign_script, f"--evaluate run {names}")
    run_main(sign_script, "--evaluate run --trust-code")
    assert report.main(["run", "--eval-episodes", "1", "--trust-code"]) == 0
    assert Path("run/evaluations").exists()


def test_a_strangers_pickles_are_opened_only_when_trusted(monkeypatch, capsys):
    flags = f"--env-id living_envs:Curriculum {SHORT} --run-dir run"
    with as_a_stranger():
        train_until(45, flags)
    before = contents("run")
    with monkeypatch.context() as patch:
        patch.delattr(pickle, "Unpickler")
        assert refused(flags, capsys)
    assert contents("run") == before

    with stopped_at(65):
        run_main(sign_script, f"{flags} --trust-code")
    run_main(sign_script, "--run-dir run")  # which is ours by now
    assert column("run", "charts/episodic_return") == list(range(1, 9))


def test_a_shipped_script_on_a_registered_task_needs_no_flag_and_nothing_beside_it_runs():
    with as_a_stranger():
        train(f"--env-id CartPole-v1 {SHORT} --mlp-sizes 4", script=dqn)
    for name in ("replay", "optax", "flax"):
        Path(f"run/{name}.py").write_text(MARK)
    change_config("run", script_folder=str(Path("run").resolve()), module_folders=["run"])
    frugalrl.load("run")
    assert report.main(["run", "--eval-episodes", "1"]) == 0
    assert Path("run/evaluations").exists() and not Path("ran").exists()


def test_an_own_run_needs_no_flag_after_a_move_and_does_after_a_change():
    marking_module()
    with stopped_at(45):
        run_script(marking_script(), f"--env-id theirs:Sign {SHORT} --run-dir run")
    shutil.copytree("run", "elsewhere/copy")
    shutil.rmtree("run")
    run_script("mine.py", "--run-dir elsewhere/copy")
    Path("theirs.py").unlink()
    Path("elsewhere/copy/imported_code/.DS_Store").touch()
    frugalrl.load("elsewhere/copy")

    wait_until_a_copy_is_newer_than_the_run()
    for index, tamper in enumerate(
        [
            lambda run: (run / "imported_code/gymnasium.py").write_text(MARK),
            lambda run: change_config(run, settings={"env_id": "os:getcwd"}),
            lambda run: change_config(run, module_folders=["/"]),
            lambda run: change_config(run, format_version=1),
        ]
    ):
        tamper(run := Path(shutil.copytree("elsewhere/copy", f"changed-{index}")))
        if index == 3:
            change_config(run, signatures=[])
        with pytest.raises(UsageError, match="trust_code"):
            frugalrl.load(run)


def test_the_key_can_come_from_the_environment_and_its_file_is_private(monkeypatch):
    own = trust.key()
    assert stat.S_IMODE(trust.key_file().stat().st_mode) == 0o600
    flags = f"--env-id living_envs:Curriculum {SHORT}"
    train_until(45, flags)
    with as_a_stranger():
        assert trust.key() != own
        monkeypatch.setenv("FRUGALRL_KEY", own)
        assert summary(train(flags))["finished"]


def test_an_unsigned_run_is_known_by_having_been_written_here(monkeypatch):
    monkeypatch.setattr("frugalrl.config.FORMAT_VERSION", 1)
    monkeypatch.setattr(trust, "signatures", lambda *_: [])
    run_script(marking_script(), f"--env-id living_envs:Sign {SHORT} --run-dir run")
    frugalrl.load(Path("run").rename("moved"))
    wait_until_a_copy_is_newer_than_the_run()
    with pytest.raises(UsageError, match="trust_code"):
        frugalrl.load(shutil.copytree("moved", "downloaded"))


def holders_of(secret):
    return [path for path, content in contents(".").items() if secret.encode() in content]


def test_a_credential_is_written_nowhere_and_is_asked_for_again(capsys):
    flags = f"--env-id living_envs:Service {SHORT} --env-kwargs api_key={SECRET} fails_at=5"
    run_main(sign_script, f"{flags} --dry-run")
    tracked = command(f"{flags} --track", expect=1, program=SIGN_SCRIPT)
    shown = "".join([*capsys.readouterr(), *tracked])
    (run,) = Path("runs").iterdir()
    assert "401 for Bearer <hidden>" in shown and "api_key=<hidden>" in shown
    assert noted(SECRET[::-1]) == 41

    with pytest.raises(SystemExit, match="2"):
        run_main(sign_script, f"--run-dir {run}")
    assert "give this one again: --env-kwargs api_key=<hidden>" in capsys.readouterr().err
    run_main(sign_script, f"{flags.replace(SECRET, 'a-new-secret')} --no-track")
    assert (summary(run)["finished"], noted("a-new-secret"[::-1])) == (True, 40)

    with pytest.raises(UsageError, match="give this one again"):
        frugalrl.load(run)
    frugalrl.load(run, env_kwargs=[f"api_key={SECRET}"])
    given = ["--env-kwargs", "unneeded=1", f"api_key={SECRET}"]
    assert report.main([str(run), "--eval-episodes", "1", *given]) == 0
    assert SECRET not in shown + "".join(capsys.readouterr())
    assert holders_of(SECRET) == holders_of("a-new-secret") == []


@pytest.mark.parametrize(
    ("typed", "stored"),
    [
        ("HF_TOKEN='hf abc def'", "HF_TOKEN='<hidden>'"),
        ("clientSecret=4f9a7c21", "clientSecret=<hidden>"),
        ("openai_key=sk-abcdefghijk", "openai_key=<hidden>"),
        ("password=1234", "password=<hidden>"),
        ("db=postgres://me:p4ss@db/prices", "db=postgres://me:<hidden>@db/prices"),
        (
            "url=https://x.example/v1?apikey=abcdef&n=3",
            "url=https://x.example/v1?apikey=<hidden>&n=3",
        ),
        (
            "login={'user':'me','client_secret':'abc'}",
            "login={'user':'me','client_secret':'<hidden>'}",
        ),
        *[
            (word, word)
            for word in [
                "obs_key=image",
                "max_tokens=512",
                "auth=false",
                "author=me",
                "eos_token=</s>",
                "secret=[4,2]",
                "token=BTC",
                "sort_key=closing_price",
                "monkey=0123456789abc",
            ]
        ],
    ],
)
def test_what_counts_as_a_credential(typed, stored):
    settings = credentials.hidden_settings({"env_kwargs": (typed,), "wandb_api_key": "abcdef"})
    assert settings == {"env_kwargs": (stored,), "wandb_api_key": "<hidden>"}


def test_a_credential_from_a_variable_stays_out_of_the_checkpoints(monkeypatch, capsys):
    monkeypatch.setenv("BROKER_API_KEY", SECRET)
    train_until(45, flags := f"--env-id living_envs:Broker {SHORT}")
    assert holders_of(SECRET) == []
    assert len(column(train(flags), "charts/episodic_return")) == 8


def test_a_run_says_so_if_it_cannot_be_signed(monkeypatch, capsys):
    Path("home").touch()
    monkeypatch.setenv("XDG_DATA_HOME", str(Path("home").resolve()))
    train(f"--env-id living_envs:Sign {SHORT}")
    assert "Set FRUGALRL_KEY" in capsys.readouterr().err


def test_a_credential_that_an_earlier_release_stored_stays_out_of_a_report():
    (stored,) = (ROOT / "tests/fixtures/release_2/runs").glob("*Prices*")
    protocol = f"market:Prices on Gymnasium; with api_key='{SECRET}'; time limit none"
    run = shutil.copytree(stored, "run")
    change_config(run, settings={"env_kwargs": [f"api_key={SECRET}"]}, protocol=protocol)
    report.main(["run"])
    assert holders_of(SECRET) == [Path("run/config.json")]


def test_a_private_module_keeps_its_mode_and_is_not_uploaded():
    Path("theirs.py").write_text(f"from living_envs import Sign\nKEY = {SECRET!r}\n")
    Path("theirs.py").chmod(0o600)
    command(f"--env-id theirs:Sign {SHORT} --track --run-dir run", program=SIGN_SCRIPT)
    assert stat.S_IMODE(Path("run/imported_code/theirs.py").stat().st_mode) == 0o600
    (log,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    artifacts = [r.artifact for r in wandb_records(log) if r.HasField("artifact")]
    sent = {file.path for artifact in artifacts for file in artifact.manifest.contents}
    assert "imported_code/living_envs.py" in sent and "imported_code/theirs.py" not in sent
    assert {path.name for path in holders_of(SECRET) if path.suffix != ".pyc"} == {"theirs.py"}


def test_a_private_script_keeps_its_mode():
    (script := marking_script()).chmod(0o600)
    run_script(script, f"--env-id CartPole-v1 {SHORT} --run-dir run")
    assert stat.S_IMODE(Path("run/mine.py").stat().st_mode) == 0o600


def test_the_users_files_in_a_runs_folder_and_at_an_exports_place_stay(capsys):
    Path("run").mkdir()
    Path("run/traceback.txt").write_text("mine")
    train_until(40, f"--env-id CartPole-v1 {SHORT}")
    Path("run/events.out.tfevents.1798219041.laptop.7.0").write_text("mine")
    Path("run/policy.onnx").write_text("mine")
    train("")
    with pytest.raises(SystemExit, match="2"):
        run_main(sign_script, "--evaluate run --export run/policy.onnx")
    assert "is no earlier export" in capsys.readouterr().err
    assert len(holders_of("mine")) == 3
    for _ in range(2):
        run_main(sign_script, "--evaluate run --export ours.onnx")


def test_a_credential_cannot_name_a_sweeps_folders():
    with pytest.raises(UsageError, match="give credentials after --"):
        sweep.read_axes([f"env-kwargs=api_key={SECRET},api_key=other"], [])
