"""Playing whole games with a policy, on environments of their own."""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from frugalrl.compute import machine
from frugalrl.envs import Envs, Episode
from frugalrl.envs.request import Playing
from frugalrl.errors import UsageError
from frugalrl.logs import video
from frugalrl.run import policies
from frugalrl.run.algorithm import Algorithm, build_envs, jitted_init, policy_of
from frugalrl.storage import folder, models, trees
from frugalrl.storage.models import Notes

Policy = policies.Policy | policies.PolicyWithMemory

MAX_ENVS, MAX_LIGHT_ENVS = 64, 512
STEP_LIMIT = 100_000  # at least, where there is no time limit and an episode might never end
_SHARE_OF_FREE_RAM = 0.5  # for its environments
DURING_TRAINING, AFTERWARDS = 1, 2  # seed streams, apart from training's and from each other
_NO_NOTES = Notes(statistics={})


class Trained(NamedTuple):
    envs: Envs  # one, and closed, as some simulators can be open only once
    policy: Policy
    model: Any
    notes: Notes


def load_trained(algorithm: Algorithm, args: Any) -> Trained:
    """The model that --evaluate names."""
    _, path = folder.locate_model(args.evaluate)
    notes = models.notes_of(path)
    options = {"playing": Playing(notes.statistics), "processes": 0}
    with build_envs(algorithm.make_envs, args, 1, args.seed, **options) as envs:
        untrained = jitted_init(algorithm.init_state, args, envs.describe())().model
    model = jax.device_put(trees.load(path, untrained))
    return Trained(envs, policy_of(algorithm, args), model, notes)


def step_keys(seed: tuple[int, ...]) -> Iterator[jax.Array]:
    key = jax.random.key(np.random.SeedSequence(seed).generate_state(1)[0] >> 1)
    while True:
        key, step_key = _split(key)
        yield step_key


def play(
    envs: Envs,
    policy: Policy,
    model: Any,
    count: int,
    seed: tuple[int, ...],
    video_path: Path | None = None,
    interrupted: Callable[[], bool] = lambda: False,
    notes: Notes = _NO_NOTES,
) -> list[Episode]:
    """Play `count` games on fresh environments like `envs`. Returns none if interrupted."""
    num_envs = envs_at_once(envs, count, machine.free_memory()[0])
    # A share for each environment: taking the first games to end would favour short ones.
    owed = np.bincount(np.arange(count) % num_envs)
    keys = step_keys(seed)
    playing = Playing(notes.statistics, _step_limit(envs, notes))
    episodes: list[Episode] = []
    with ExitStack() as stack:
        fresh = envs.remake(num_envs, seed, playing=playing, render=bool(video_path))
        stack.enter_context(fresh)
        film = stack.enter_context(video.filming(video_path, fresh.render)) if video_path else None
        act = policy.playing(fresh) if isinstance(policy, policies.PolicyWithMemory) else policy
        while owed.any():
            if interrupted():
                return []
            if film:
                film()
            for episode in fresh.step(act(model, fresh.obs, next(keys))).episodes:
                if episode.env == 0:
                    film = None
                if owed[episode.env]:
                    owed[episode.env] -= 1
                    episodes.append(episode)
    return episodes


def envs_at_once(envs: Envs, episodes: int, free_bytes: float) -> int:
    if envs.are_light and episodes >= 4 * MAX_LIGHT_ENVS:  # a step's cost is that of the calls
        return MAX_LIGHT_ENVS
    fitting = int(_SHARE_OF_FREE_RAM * free_bytes / max(envs.bytes_each, 1))
    return min(episodes, MAX_ENVS, max(fitting, 1))


def cut_short(envs: Envs, notes: Notes, episodes: list[Episode]) -> int:
    """How many had not ended by themselves."""
    return sum(episode.length >= (_step_limit(envs, notes) or math.inf) for episode in episodes)


def describe_cut(cut: int, episodes: list[Episode]) -> str:
    limit = max(episode.length for episode in episodes)
    return (
        f"{cut} of {len(episodes)} episodes were cut at {limit:,} steps, as the environment has no "
        "time limit. --max-episode-steps sets one."
    )


def evaluate(algorithm: Algorithm, args: Any) -> None:
    """Play the model that --evaluate names, and print the result as a line of JSON."""
    if args.eval_episodes == 0:
        raise UsageError("--evaluate needs --eval-episodes of 1 or more")
    run_dir, model_path = folder.locate_model(args.evaluate)
    envs, policy, model, notes = load_trained(algorithm, args)
    video_path = None
    if args.capture_video:
        check_rendering(envs)
        video_path = run_dir / "videos" / f"{model_path.stem}-seed-{args.seed}.mp4"
        if not os.access(video_path.parent if video_path.parent.exists() else run_dir, os.W_OK):
            raise UsageError(
                f"--capture-video: cannot write in {video_path.parent}. Evaluate a copy of the run."
            )
    print(envs.protocol, flush=True)
    seed = (args.seed, AFTERWARDS)
    episodes = play(envs, policy, model, args.eval_episodes, seed, video_path, notes=notes)
    returns = [episode.score for episode in episodes]
    lengths = [episode.length for episode in episodes]
    mean, std = np.mean(returns), np.std(returns)
    result = {"mean": mean, "std": std, "returns": returns, "lengths": lengths}
    if (success := success_rate(episodes)) is not None:
        result["success"] = success
    if cut := cut_short(envs, notes, episodes):
        result["cut"] = cut
        print(describe_cut(cut, episodes))
    print(json.dumps(result))


def success_rate(episodes: list[Episode]) -> float | None:
    """Some environments write `success` only when there is one, so silence counts as failure."""
    successes = [episode.numbers["success"] for episode in episodes if "success" in episode.numbers]
    return sum(successes) / len(episodes) if successes else None


def check_rendering(envs: Envs) -> None:
    """Fail at the start, not at the first evaluation."""
    try:
        with envs.remake(1, 0, render=True) as filmed:
            shape = filmed.render().shape
    except Exception as error:  # each environment fails in its own way
        raise UsageError(f"--capture-video: the environment cannot render: {error}") from error
    if len(shape) != 3 or shape[2] != 3:
        raise UsageError('--capture-video: render_mode="rgb_array" must give an RGB picture')


def _step_limit(envs: Envs, notes: Notes) -> int | None:
    return None if envs.time_limit else max(STEP_LIMIT, 2 * notes.longest_episode)


@jax.jit
def _split(key: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(jax.random.split(key))
