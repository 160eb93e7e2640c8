"""The parts of work on several machines that need no running Ray."""

import shlex
import socket
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny_script
from helpers import ROOT, TINY, checkpoints, contents, parse, summary, train, train_until

import ddpg
import dqn_atari
import sac
import sweep
import td3
from frugalrl import TrainingRun, UsageError, open_run
from frugalrl.algorithm import jitted_init
from frugalrl.ray import connect
from frugalrl.ray.actors import Recipe, Setup
from frugalrl.ray.sweep import Snapshots, apply_changes, listing

CONST = f"--env-id tiny_envs:Const-v0 {TINY}"


@pytest.fixture
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound.getsockname()[1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-actors 9999", "needs 9999 CPUs, and this machine has"),
        ("--ray-address 127.0.0.1:{port}", "--ray-address needs --num-actors"),
        ("--num-actors 1 --ray-address 127.0.0.1:{port}", r"127.0.0.1:\d+ does not answer"),
        ("--num-actors 1 --ray-address ray://127.0.0.1:{port}", "write the HOST:PORT"),
        ("--num-actors 1 --actor-cpus 1.5", "--actor-cpus must be whole"),
        ("--num-actors 1 --ray-files absent", "there is no absent"),
        ("--num-actors 1 --buffer-size 100 --chunk-steps 101", "more than --buffer-size"),
    ],
)
def test_actors_that_cannot_start_are_refused_and_nothing_is_written(flags, message, closed_port):
    with pytest.raises(UsageError, match=message):
        train(f"{CONST} {flags.format(port=closed_port)}")
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ray-address 127.0.0.1:{port}", "does not answer"),
        ("--gpus-per-run 1", "--gpus-per-run needs --ray-address"),
        ("--ray-address 127.0.0.1:{port} --gpus-per-run 1.5", "--gpus-per-run must be whole"),
    ],
)
def test_a_sweep_that_cannot_reach_its_cluster_is_refused(flags, message, closed_port):
    with pytest.raises(UsageError, match=message):
        sweep.main([tiny_script.__file__, *shlex.split(flags.format(port=closed_port))])
    assert not Path("sweeps").exists()


def test_without_ray_the_message_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UsageError, match=r'pip install -e ".\[ray\]"'):
        train(f"{CONST} --num-actors 1")


def test_collecting_before_the_loop_of_a_finished_run_needs_no_ray(monkeypatch):
    flags = f"{CONST} --total-timesteps 8 --eval-interval 0"
    before = contents(train(flags))
    monkeypatch.setitem(sys.modules, "ray", None)
    with open_run(parse(f"{flags} --run-dir run --num-actors 1"), dqn_atari.ALGORITHM) as run:
        model = run.state(dqn_atari.init_state).model
        run.actors(dqn_atari.init_actor, dqn_atari.collect).collect(model)
    assert contents("run") == before


def recipe_of(script, flags):
    """What the script's `train` would have each Ray node build."""
    recipes = []

    def note_and_leave(run, init_actor, collect, spread):
        recipes.append(Recipe(script.make_envs, init_actor, collect, spread))
        sys.exit()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(TrainingRun, "actors", note_and_leave)
        train(flags, script=script)
    return recipes[0]


@pytest.mark.parametrize("script", [ddpg, td3, sac])
@pytest.mark.slow
def test_the_last_actor_has_the_spread_times_the_noise_of_the_first(script):
    flags = "--env-id Pendulum-v1 --hidden-sizes 4 --num-envs 200 --exploration-spread 0.01"
    args, recipe, deviations = parse(flags, script), recipe_of(script, flags), []
    for rank in (0, 1):
        collector = Setup(args, recipe, {}, pack=None, model=None).collector(rank, seed=1)
        with collector.envs as envs:
            model = jitted_init(script.init_state, args, envs.describe())().model
            means = script.policy(args, model, envs.obs, None) / 2  # the bounds are -2 and 2
            new, _, _ = collector.collect(model, 10**6)
            deviations.append(np.median(abs(new.actions - means)))
    assert deviations[1] / deviations[0] == pytest.approx(0.01, rel=0.3)


@pytest.mark.parametrize(
    ("end_e", "ladder"), [(0.01, [0.01, 0.04, 0.16]), (0.1, [0.1, 0.4, 1])], ids=["low", "capped"]
)
def test_dqn_s_actors_end_at_a_ladder_of_epsilons(end_e, ladder):
    flags = f"{CONST} --end-e {end_e} --exploration-spread 16"
    setup = Setup(parse(flags), recipe_of(dqn_atari, flags), {}, pack=None, model=None)
    ends = []
    for rank in (0, 0.5, 1):
        collector = setup.collector(rank, seed=1)
        with collector.envs:
            ends.append(dqn_atari.epsilon_at(collector._args, 10**9))
    assert ends == pytest.approx(ladder)


def test_nodes_get_the_user_s_packages_with_their_data_and_no_installed_one(monkeypatch):
    Path("my_game/levels").mkdir(parents=True)
    for name in ("my_game/__init__.py", "my_game/levels/1.txt", "my_game/.secret", "unused.py"):
        Path(name).write_text("# twenty bytes long")
    monkeypatch.syspath_prepend(".")
    monkeypatch.setitem(sys.modules, "my_game", __import__("my_game"))
    code = connect.own_code(ROOT / "ddpg.py")
    assert {"ddpg.py", "frugalrl", "replay.py", "my_game"} <= code.keys()
    assert not {"jax", "numpy", "json", "unused.py"} & code.keys()
    with connect.bundle({"my_game": code["my_game"]}) as folder:
        assert {path.name for path in contents(folder)} == {"__init__.py", "1.txt"}
    monkeypatch.setattr(connect, "MAX_CODE_BYTES", 30)
    with pytest.raises(UsageError, match="Move large files"), connect.bundle(code):
        pass


def test_a_copy_of_a_run_resumes_wherever_its_node_is_lost():
    flags = f"{CONST} --total-timesteps 320 --eval-interval 0 --keep-checkpoints 1"
    Path("node").mkdir()
    snapshots = Snapshots(Path("node"), Path("held"))

    def copy(target, changes, files=1000):
        sent = iter(range(files))

        def pieces(name):
            if next(sent, None) is None:
                raise ConnectionError
            yield (snapshots.held / name).read_bytes()[: changes.sizes[name]]

        apply_changes(Path(target), changes, pieces)

    def held(folder):
        return {name: Path(folder, name).read_bytes() for name in listing(Path(folder))}

    train_until(100, flags, "node")
    first, as_it_was = snapshots.take(), held("node")
    train_until(200, flags, "node")  # which removes that checkpoint
    cuts = range(9)
    for target in ["whole", *map(str, cuts)]:
        copy(target, first)
    assert held("whole") == as_it_was

    assert snapshots.has_new_checkpoint()
    second = snapshots.take()
    assert "dqn_atari.py" not in second.sizes
    copy("whole", second)
    assert held("whole") == held("node")
    steps = set()
    for cut in cuts:
        with pytest.raises(ConnectionError):
            copy(str(cut), second, files=len(second.sizes) - 1 - cut)
        [checkpoint] = checkpoints(str(cut))
        steps.add(checkpoint.step)
        assert summary(train(flags, str(cut)))["finished"]
    assert len(steps) == 2
