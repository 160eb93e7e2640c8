"""On real Ray nodes, which have the dependencies and none of the driver's files."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import namespaces
import numpy as np
import psutil
import pytest
import test_rainbow
import test_td7
from helpers import ROOT, TINY, checkpoints, column, edited_copy, rows, summary, wait_for

from frugalrl import ArraySpec
from frugalrl.model_file import notes_of
from replay import Replay

CATCH = (
    "--no-impala --conv-channels 8 --conv-kernels 4 --conv-strides 4 --num-quantiles 4 "
    "--gamma 0.9 --eval-e 0 --total-timesteps 6000"
)
GAME = """
from pathlib import Path

import gymnasium
from tiny_envs import Counter


class Paid(Counter):
    def __init__(self, file):
        super().__init__()
        self.file = Path(file)

    def step(self, action):
        self.time += 1
        return self.observe(), float(self.file.read_text()), False, False, {}


def halved(env):
    return gymnasium.wrappers.TransformReward(env, lambda reward: reward / 2)
"""


@pytest.fixture(scope="module")
def network():
    try:
        made = namespaces.Network()
    except OSError as error:
        pytest.skip(f"Ray is only started where nothing can leave the machine: {error}")
    with made:
        yield made


@pytest.fixture(scope="module")
def cluster(network, tmp_path_factory):
    with namespaces.Cluster([tmp_path_factory.getbasetemp()], notices_in=3) as made:
        yield made


@pytest.fixture
def start():
    """Starts a script in a network, and kills it at the test's end."""
    started = []

    def start_in(network, script, flags, program=(sys.executable,)):
        output = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        started.append(network.start([*program, script, *shlex.split(flags)], **output))
        return started[-1]

    yield start_in
    for process in started:
        process.kill()
        process.wait()


def the_node(cluster):
    """Each test leaves one node running, as another takes seconds to start."""
    running = cluster._machines.keys() - {namespaces.HEAD}
    return running.pop() if running else cluster.add_node()


def newest(run_dir, name):
    try:
        return rows(run_dir, name)[-1][name]
    except (OSError, ValueError, IndexError):
        return -1


def processes_of(cluster, node, word):
    family = psutil.Process(cluster.pid(node)).children(recursive=True)
    return [process for process in family if word in process.name()]


def test_an_edited_script_trains_through_a_hung_actor_a_lost_node_and_a_kill(cluster, start):
    edited_copy(  # a network whose best action is 1, no exploration, and one more column
        ROOT / "dqn_atari.py",
        ("reward_unit * q,", "reward_unit * favouring_1(q),"),
        (
            "\nclass Model(",
            "\ndef favouring_1(q):\n    return q.at[:, 1].add(1e3)\n\nclass Model(",
        ),
        ("linear_schedule(args.start_e, args.end_e, duration, step)", "0.0"),
        ("    return new\n", "    return new.with_columns(twice=2 * new.obs)\n"),
        ("        spec.obs,\n", "        spec.obs,\n        columns={'twice': spec.obs},\n"),
    )
    Path("game.py").write_text(GAME)
    shutil.copy(ROOT / "tests/tiny_envs.py", ".")
    Path("data").mkdir()
    Path("data/pay").write_text("0.5")
    flags = (
        "--env-id game:Paid --env-kwargs file=data/pay --env-wrappers game:halved "
        f"{TINY} --eval-interval 0 --num-envs 2 --train-frequency 8 "
        "--buffer-size 1e5 --log-interval 64 --checkpoint-seconds 0.5 --run-dir run"
    )
    on_ray = (
        f"--total-timesteps 1e5 --num-actors 1 --ray-address {namespaces.ADDRESS} "
        "--ray-files data --actor-timeout 4 --chunk-steps 4"
    )

    def wait_until_it_trains(replaced):
        wait_for(lambda: newest("run", "actors/replaced") >= replaced, process)
        step = newest("run", "global_step")
        wait_for(lambda: checkpoints("run") and checkpoints("run")[0].step > step + 200, process)

    node = the_node(cluster)
    process = start(cluster, "mine.py", f"{flags} {on_ray}")
    wait_until_it_trains(replaced=0)
    [actor] = processes_of(cluster, node, "ray::Remote")
    actor.suspend()
    wait_until_it_trains(replaced=1)
    cluster.kill(node)
    node = cluster.add_node()
    wait_until_it_trains(replaced=2)
    process.kill()
    output = process.communicate()[0]
    assert "did not answer in time" in output
    assert f"Actor 0 starts on {node}" in output
    assert 0 < max(column("run", "actors/policy_lag")) <= 1  # a chunk of 8 steps earns 1 update
    assert min(column("run", "actors/weight_bytes_per_step")[2:]) > 0

    saved = checkpoints("run")[0]
    replay = Replay(100_000, (3,), seed=0, columns={"twice": ArraySpec((3,), np.float32)})
    replay.load(saved.path / "replay.npz")
    batch = replay.sample(20 * len(replay), n_step=5, gamma=0.5)
    lengths = np.rint(-np.log2(batch.discounts))
    assert (batch.next_obs - batch.obs).tolist() == [[0, 0, length] for length in lengths]
    assert len(set(batch.obs[:, 0])) == 6  # three processes, each with two environments of its own
    assert len(set(batch.indices[lengths < 5])) == 6 * 4  # so windows do go on from chunk to chunk
    assert batch.rewards.tolist() == (0.5 * (1 - 0.5**lengths)).tolist()
    assert set(batch.actions) == {1}
    assert batch.twice.tolist() == (2 * batch.obs).tolist()

    process = start(cluster, "mine.py", f"{flags} --total-timesteps 1e5 --max-seconds 1")
    assert f"Resuming from step {saved.step:,}" in process.communicate()[0]
    ended = summary("run")
    assert ended["global_step"] >= saved.step
    assert ended["updates"] == pytest.approx((ended["global_step"] - 64) / 8, abs=1)


@pytest.mark.slow
def test_a_script_of_the_last_release_trains_with_actors_under_uv(cluster, start):
    shutil.copy(*ROOT.glob("tests/fixtures/release_2/runs/*Pong*/dqn_atari.py"), "released.py")
    flags = (
        f"--env-id CartPole-v1 {TINY} --total-timesteps 640 --eval-interval 0 --chunk-steps 4 "
        f"--num-actors 1 --ray-address {namespaces.ADDRESS} --run-dir out"
    )
    node = the_node(cluster)
    # Under a parent that Ray takes for `uv run`, with the project's file in a folder above.
    Path("run").write_text(f'{sys.executable} "$@"; exit $?')
    Path("../pyproject.toml").touch()
    process = start(cluster, "released.py", flags, ["bash", "-c", 'exec -a uv bash run "$@"', "-"])
    output = process.communicate(timeout=180)[0]
    assert process.returncode == 0, output
    assert f"Actor 0 starts on {node}" in output
    ended = summary("out")
    assert (ended["global_step"], ended["updates"]) == (640, (640 - 64) / 8)
    assert (newest("out", "replay/size"), newest("out", "actors/running")) == (640, 1)
    assert column("out", "charts/episodic_return")


@pytest.mark.parametrize("loses_a_node", [False, True])
@pytest.mark.slow
def test_a_sweep_saves_on_a_signal_and_goes_on_also_after_a_lost_node(loses_a_node, cluster, start):
    for name in ("tiny_script.py", "tiny_envs.py", "slow"):
        shutil.copy(ROOT / "tests" / name, ".") if "." in name else Path(name).touch()
    line = (
        f"tiny_script.py --out out --eval-episodes 2 --ray-address {namespaces.ADDRESS} {{}} "
        "-- --total-timesteps 2000 --checkpoint-seconds 0.5"
    )
    run_dir = Path("out/seed=1")

    node = the_node(cluster)
    process = start(cluster, ROOT / "sweep.py", line.format("--ray-files slow"))
    wait_for(lambda: checkpoints(run_dir) and checkpoints(run_dir)[0].step > 10, process)
    if loses_a_node:
        cluster.kill(node)
        node = cluster.add_node()
        wait_for(lambda: newest(run_dir, "charts/restarts") == 1, process)
    process.terminate()
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 143
    assert ("It goes on from its last checkpoint" in output) == loses_a_node
    assert 10 < summary(run_dir)["global_step"] == checkpoints(run_dir)[0].step < 2000

    process = start(cluster, ROOT / "sweep.py", line.format(""))
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    assert not [p for p in processes_of(cluster, node, "python") if "sleep" in p.cmdline()[-1]]
    ends = [row["global_step"] for row in rows(run_dir, "charts/episodic_return")]
    assert ends == sorted(set(ends))
    assert np.load(run_dir / "best_model.npz")["steps"] == 2000
    assert json.loads((run_dir / "config.json").read_text())["script_folder"] == str(Path.cwd())
    assert "2 episodes" in Path("out/report/results.csv").read_text()


@pytest.mark.slow
def test_a_cluster_with_too_few_cpus_is_named(cluster, start):
    flags = f"--env-id CartPole-v1 {TINY} --ray-address {namespaces.ADDRESS} --ray-timeout 5"
    process = start(cluster, ROOT / "dqn_atari.py", f"{flags} --num-actors 3 --actor-cpus 2")
    output = process.communicate(timeout=60)[0]
    assert "error: --num-actors 3 needs 6 CPUs, and only 0 had started after 5 s" in output
    assert process.returncode == 2


def test_ray_starts_here_and_free_actors_of_unlike_noise_run_ahead_until_a_signal(network, start):
    edited_copy(  # each transition notes its actor's noise
        ROOT / "ddpg.py",
        (
            "new._replace(actions=actions)",
            "new._replace(actions=actions).with_columns(noise=[args.exploration_noise] * 2)",
        ),
        (
            "        spec.obs,\n",
            "        spec.obs,\n        columns={'noise': frugalrl.ArraySpec((), np.float64)},\n",
        ),
    )
    flags = (
        "--env-id Pendulum-v1 --hidden-sizes 16 --learning-starts 100 --eval-interval 0 "
        "--updates-per-step 8 --num-actors 2 --free-actors --log-interval 100 --run-dir run "
        "--actor-cpus 0.5 --num-envs 2 --buffer-size 1e5 --exploration-noise 0.5 "
        "--exploration-spread 0.25 --env-wrappers gymnasium.wrappers:NormalizeObservation"
    )
    process = start(network, "mine.py", flags)
    wait_for(lambda: newest("run", "actors/running") == 2, process)
    step = max(newest("run", "global_step") + 500, 2000)  # so that both have chunks in the replay
    wait_for(lambda: newest("run", "global_step") > step, process)
    family = psutil.Process(process.pid).children(recursive=True)
    process.terminate()
    output = process.communicate(timeout=60)[0]
    assert process.returncode == 143, output
    ended = summary("run")
    assert checkpoints("run")[0].step == ended["global_step"]
    of_the_actors = notes_of(Path("run/best_model.npz")).statistics
    assert of_the_actors["0.NormalizeObservation.obs_rms.count"] > 100
    assert 0 < ended["updates"] < 0.8 * 8 * (ended["global_step"] - 100)
    _, alive = psutil.wait_procs(family, timeout=10)
    assert not [p for p in alive if p.status() != psutil.STATUS_ZOMBIE]

    columns = {"noise": ArraySpec((), np.float64)}
    replay = Replay(100_000, (3,), action_shape=(1,), action_dtype=np.float32, columns=columns)
    replay.load(checkpoints("run")[0].path / "replay.npz")
    assert set(replay.sample(20 * len(replay)).noise) == {0.5, 0.125}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags", "goal"),
    [
        ("rainbow_atari.py", f"{test_rainbow.QUICK} --env-id tiny_envs:Catch-v0 {CATCH}", 0.8),
        ("td7.py", f"{test_td7.SMALL} --env-id tiny_envs:Aim-v0 --total-timesteps 2000", -0.05),
    ],
    ids=["rainbow", "td7"],
)
def test_rainbow_and_td7_learn_from_actors(network, start, script, flags, goal):
    shutil.copy(ROOT / "tests/tiny_envs.py", ".")
    flags += " --num-actors 2 --actor-cpus 0.5 --eval-episodes 50 --run-dir run"
    process = start(network, ROOT / script, flags)
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert max(column("run", "actors/running")) == 2
    assert np.mean(column("run", "charts/episodic_return")[:50]) < goal - 0.1
    assert column("run", "eval/episodic_return")[-1] > goal
