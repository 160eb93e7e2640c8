"""Naming an environment of one's own, its arguments, its info, its seeds and its faults."""

import pickle
import random

import gymnasium as gym
import numpy as np
import pytest
import user_envs
from gymnasium import spaces
from made_to_order import TWO, VECTOR, make, play

from frugalrl import UsageError, make_envs
from frugalrl.envs.make import _as_shipped
from frugalrl.envs.single import CallersRandom, GlobalRandom
from frugalrl.envs.spec import Episode
from frugalrl.errors import explanation


def episodes(envs, count):
    return [episode for step in play(envs, count) for episode in step.episodes]


def test_a_class_is_the_same_as_its_registered_id():
    with make_envs("user_envs:Sign", 2, 0) as one, make_envs("user_envs:Sign-v0", 2, 0) as other:
        np.testing.assert_equal(play(one, 12), play(other, 12))


def test_a_function_takes_arguments_and_wrappers_and_so_do_remakes():
    words = dict(env_kwargs=("steps=3",), env_wrappers=("user_envs:doubled", "user_envs:plus_one"))
    with make_envs("user_envs:short_cart_pole", 1, 0, **words) as envs, envs.remake(1, 1) as again:
        assert episodes(envs, 3) == episodes(again, 3) == [(0, 3 * (2 * 1 + 1), 3)]
        assert envs.time_limit == 3
        assert "with steps=3; wrapped in user_envs:doubled, user_envs:plus_one" in envs.protocol
    with make_envs("user_envs:Sign", 1, 0, max_episode_steps=2) as envs:
        assert play(envs, 2)[-1].truncated


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("8", 8), ("-1e-3", -0.001), ("TRUE", True), ("false", False), ("None", None)],
        *[("[1,2.5]", [1, 2.5]), ("[[true],[red, 'a b']]", [[True], ["red", "a b"]]), ("[]", [])],
        *[("4x4", "4x4"), ("maps/a=b.txt", "maps/a=b.txt"), ("", ""), ("'8'", "8"), ("007", "007")],
        *[("(3,4)", (3, 4)), ("{'a':1}", {"a": 1}), ("red,blue", "red,blue"), ("'1,2'", "1,2")],
    ],
)
def test_arguments_are_read_as_their_types(text, value):
    with make_envs("user_envs:Settable", 1, 0, env_kwargs=(f"size={text}",)) as envs:
        assert repr(envs.info) == repr([{"size": value}])


@pytest.mark.parametrize(
    ("env_id", "keywords", "message"),
    [
        ("user_envs:Settable", dict(env_kwargs=("size",)), "such as size=8"),
        ("user_envs:Settable", dict(env_kwargs=("a=1", "a=2")), "a twice"),
        ("user_envs:Settable", dict(env_kwargs=("a=[1,",)), "a list as one word"),
        ("user_envs:Settable", dict(env_kwargs=("a=1,b=2",)), "a word of its own"),
        ("user_envs:Settable", dict(env_kwargs=("a=1,000",)), "write a list as"),
        ("user_envs:Sign", dict(env_kwargs=("a=1",)), "--env-kwargs do not fit"),
        ("user_envs:Fragile-v0", dict(env_kwargs=("a=1",)), "--env-kwargs do not fit"),
        ("user_envs:doubled", {}, "--env-kwargs do not fit.*missing"),
        ("user_envs:Sing", {}, "Nearest: Sign"),
        ("builtins:dict", {}, "gave a dict, not a gymnasium.Env"),
        ("user_envs:Sign", dict(env_wrappers=("doubled",)), "write module:Name"),
        ("user_envs:Sign", dict(env_wrappers=("user_envs:tripled",)), "no class or function"),
        ("user_envs:Sign", dict(env_wrappers=("gymnasium.wrappers:TimeLimit",)), "Name a function"),
        ("user_envs:Sign", dict(backend="envpool"), "cannot run"),
        ("CartPole-v1", dict(backend="envpool", env_wrappers=("a:b",)), "do not go with"),
        ("CartPole-v1", dict(backend="ray"), "must be one of"),
        ("CartPole-v1", dict(processes=-1), "--env-processes must be"),
        ("NChain-v0", dict(backend="gymnasium"), "only envpool has"),
        ("Pong-v4", dict(backend="envpool"), "at random"),
        ("CartPole-v1", dict(env_kwargs=("gravity=1",)), "gravity is not an option"),
        ("CartPole-v1", dict(env_kwargs=("max_episode_steps=long",)), "its default is 500"),
        ("CartPole-v1", dict(env_kwargs=("seed=1",)), "use --seed"),
        ("Pong-v5", dict(env_kwargs=("noop_max=0",)), "1 or more"),
    ],
)
def test_mistakes_name_their_flag(env_id, keywords, message):
    with pytest.raises(UsageError, match=message):
        make_envs(env_id, 1, 0, **keywords)


@pytest.mark.parametrize("env_id", ["CartPole-v1", "PongNoFrameskip-v4"])
def test_an_id_that_the_user_registers_is_the_users(env_id, monkeypatch):
    _as_shipped.cache_clear()  # as if it was registered before we were imported
    monkeypatch.setitem(gym.registry, env_id, gym.envs.registration.EnvSpec(env_id, user_envs.Sign))
    with make_envs(env_id, 1, 0) as envs:
        assert envs.obs.shape == (1, 3)
    with make_envs(env_id, 1, 0, backend="envpool") as envs:
        assert envs.backend == "envpool"


def test_so_is_gymnasiums_class_registered_with_other_settings(monkeypatch):
    spec = gym.envs.registration.EnvSpec(
        "CartPole-v1", gym.spec("CartPole-v1").entry_point, max_episode_steps=7
    )
    monkeypatch.setitem(gym.registry, "CartPole-v1", spec)
    with make_envs("CartPole-v1", 1, 0) as envs:
        assert (envs.backend, envs.time_limit) == ("gymnasium", 7)


def test_global_generators_are_seeded_and_nobody_else_disturbs_them():
    def course(seed, is_disturbed=False):
        with make_envs("user_envs:BothRandoms", 3, seed) as envs:
            seen = []
            for _ in range(12):
                seen.append(envs.step([0] * 3).next_obs)
                if is_disturbed:
                    random.gauss(0, 1), np.random.normal()
                    with envs.remake(1, 5) as evaluation:
                        evaluation.step([0])
            return np.stack(seen)

    assert np.array_equal(course(1), course(1, is_disturbed=True))
    both = np.stack([course(1), course(2)])
    assert len(np.unique(both)) == both.size


def test_an_environment_that_seeds_them_itself_gets_the_usual_numbers():
    def obs(time):
        if time == 0:
            random.seed(3), np.random.seed(3)
        return [random.random(), np.random.rand(), random.gauss(0, 1)]

    expected = np.float32([obs(time) for time in range(4)])
    scripts_own = random.getstate(), np.random.get_state()[1:3]
    with make(obs=obs) as envs:
        assert np.array_equal([step.obs[1] for step in play(envs, 4)], expected)
    np.testing.assert_equal((random.getstate(), np.random.get_state()[1:3]), scripts_own)


def test_its_random_is_an_undisturbed_generator_however_seldom_or_much_it_draws():
    own, plain, rng = GlobalRandom(7), random.Random(7), np.random.default_rng(0)
    random.seed(8)
    scripts_own, callers = random.Random(8), CallersRandom()
    for words, gausses in rng.choice([0, 0, 1, 2, 623, 624, 625], (400, 2)).tolist():
        with callers, own:
            assert random.getrandbits(32 * words) == plain.getrandbits(32 * words)
            assert gausses != 1 or random.gauss() == plain.gauss()
        assert gausses != 2 or random.gauss() == scripts_own.gauss()


def test_info_is_free_form_and_is_that_of_the_step_not_of_the_reset():
    with make_envs("user_envs:MixedInfo", 8, 0) as envs:
        assert play(envs, 10)[-1].terminated.all()
        assert {info["hit_at"] for info in envs.info} == {10, None}


def test_success_counts_at_any_step_and_is_success_at_the_end():
    def numbers(info):
        with make(info=info) as envs:
            return [episode.numbers for episode in episodes(envs, 8)]

    assert numbers(lambda time: {"success": time == 2}) == [{"success": 1}] * 4
    assert numbers(lambda time: {"is_success": time == 2}) == [{"success": 0}] * 4
    assert numbers(lambda time: {"success": time == 0}) == [{"success": 0}] * 4
    assert numbers(lambda time: {}) == [{}] * 4


def test_named_numbers_are_kept_and_others_warned_of_once(capsys):
    keys = ("time", "name", "absent")
    with (
        make(info=lambda time: {"time": np.array([time]), "name": "a"}, log_info=keys) as envs,
        envs.remake(1, 1) as again,
    ):
        found = episodes(envs, 8) + episodes(again, 4)
    assert [episode.numbers for episode in found] == [{"time": 4.0}] * 5
    first, second = capsys.readouterr().err.splitlines()
    assert "name is not a finite number" in first
    assert "absent is not in the info" in second


def test_an_episode_is_still_three_values():
    episode = pickle.loads(pickle.dumps(Episode(0, 1.0, 2, {"success": 1.0})))
    assert episode == (0, 1.0, 2) == Episode(0, 1.0, 2)
    assert episode._replace(env=3).numbers == episode.numbers == {"success": 1.0}


@pytest.mark.parametrize("name", ["ArrayReward", "ScalarObs", "ArrayReward-v0", "ScalarObs-v0"])
@pytest.mark.filterwarnings("error")
def test_a_number_and_an_array_of_one_stand_for_each_other(name):
    with make_envs(f"user_envs:{name}", 2, 0, actions="either") as envs:
        step = play(envs, 11)[-1]
    assert (step.rewards.shape, step.obs.ndim) == ((2,), 2)


def blamed(call):
    with pytest.raises(Exception) as caught:
        call()
    assert caught.value.is_environments_fault
    return explanation(caught.value)


@pytest.mark.parametrize("name", ["OldStep", "OldStep-v0"])
@pytest.mark.parametrize("limit", [None, 5])
def test_the_old_step_is_named_with_the_way_out(name, limit):
    with make_envs(f"user_envs:{name}", 1, 0, max_episode_steps=limit) as envs:
        message = blamed(lambda: envs.step([0]))
    assert "old Gym API" in message and "terminated, truncated" in message


@pytest.mark.parametrize("reset", [lambda self: 0, lambda self, **_: np.zeros(3)])
def test_so_is_the_old_reset(reset):
    assert "old Gym API" in blamed(lambda: make(members={"reset": reset}))


@pytest.mark.parametrize("structured", [True, False])
@pytest.mark.parametrize("when", [0, 2, 4])
@pytest.mark.parametrize(
    ("space", "bad", "message"),
    [
        (VECTOR, [0, np.nan, 0], "NaN"),
        (VECTOR, [0, -np.inf, 0], "infinite"),
        (VECTOR, [0, 1e39, 0], "too large for 32 bits"),
        (spaces.Box(-1, 1, (3,), np.float64), [0, 1e39, 0], "too large for 32 bits"),
        (VECTOR, [0, 0], "of shape (2,)"),
        (VECTOR, None, "not made of numbers"),
        (VECTOR, ["a", "b", "c"], "not made of numbers"),
        (spaces.Box(0, 255, (1,), np.uint8), [256], "256 in it"),
        (spaces.Box(0, 255, (1,), np.uint8), [0.5], "0.5 in it"),
        (spaces.Discrete(3), 3, "not in Discrete(3)"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_bad_observation_is_blamed_at_once_by_name(space, bad, message, when, structured):
    def obs(time):
        return {"arm": {"angle": bad if time == when else space.sample()}}

    nested = spaces.Dict(arm=spaces.Dict(angle=space))
    said = blamed(lambda: play(make(nested, obs=obs, structured=structured), when))
    assert said.startswith("the environment made_to_order:Ordered")
    assert message in said and "'arm.angle'" in said


def test_other_bad_output_is_blamed_and_leaves_the_observation_as_it_was():
    for reward, message in [(np.inf, "infinite"), (1e39, "32 bits"), ([1, 2], "not one number")]:
        with make(members={"reward": reward}) as envs:
            before, tally = envs.obs, envs.start_tally()
            assert message in blamed(lambda: envs.step([0, 0]))
            assert envs.obs is before and tally.steps == 0
    huge = spaces.Box(0, 2**40, (1,), np.int64)
    assert "32 bits" in blamed(lambda: make(huge, obs=lambda _: [2**31]))
    assert make(huge, obs=lambda _: [2**31], actions="either").obs[0] == 2**31
    assert "did not return" in blamed(lambda: make(spaces.Dict(a=VECTOR), obs=lambda _: {}))


def test_a_scripts_bad_action_is_not_the_environments_fault():
    with make() as envs, pytest.raises(ValueError) as caught:
        envs.step([0, 2])
    assert not hasattr(caught.value, "is_environments_fault")


def test_environments_that_are_refused_are_closed():
    with pytest.raises(UsageError, match="continuous"):
        make_envs("user_envs:OpensOnce", 1, 0, actions="continuous")
    assert "already in use" in blamed(lambda: make_envs("user_envs:OpensOnce", 2, 0))
    assert not user_envs.OpensOnce.is_open


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.parametrize("count", [2, 3])  # with 2, a batch's rows can pass for a goal's numbers
def test_the_environments_own_reward_is_computed_on_batches(count, processes):
    keywords = dict(actions="continuous", structured=True, processes=processes)
    with make_envs("user_envs:Reach", count, 0, **keywords) as envs:
        compute_reward = envs.describe().goal_reward()
        for step in play(envs, 3):
            goals = step.next_obs["achieved_goal"], step.next_obs["desired_goal"]
            assert np.array_equal(compute_reward(*goals), step.rewards)


def test_what_hindsight_lacks_is_said():
    def refused(envs, cause):
        with envs, pytest.raises(UsageError, match=cause):
            envs.describe().goal_reward()

    goals = dict(achieved_goal=VECTOR, desired_goal=VECTOR)
    refused(make(structured=True), "achieved_goal and desired_goal")
    refused(make(spaces.Dict(goals), structured=True), "no method compute_reward")
    refused(make(spaces.Dict(goals | {"desired_goal": TWO}), structured=True), "one shape")
