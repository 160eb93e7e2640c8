"""Environments run by Gymnasium: the user's own, and Atari with a random frame skip."""

from typing import Any

import gymnasium as gym
import numpy as np
from PIL import Image

from frugalrl.envs import atari
from frugalrl.envs.base import Envs, Outcome


class GymnasiumEnvs(Envs):
    def __init__(
        self,
        env_id: str,
        seeds: list[int],
        time_limit: int | None,
        render: bool,
        atari_protocol: atari.Protocol | None = None,
        episodic_life: bool = False,
    ) -> None:
        options: dict[str, Any] = {"render_mode": "rgb_array"} if render else {}
        protocol = f"{env_id} on Gymnasium"
        if atari_protocol is not None:
            protocol = atari_protocol.describe(env_id.partition("-")[0], episodic_life)
            time_limit = time_limit or atari.MAX_FRAMES // 3  # 3 frames a step on average

        def make_one() -> gym.Env:
            if atari_protocol is not None:
                return _stacked_atari(env_id, max_episode_steps=time_limit, **options)
            env = gym.make(env_id, max_episode_steps=time_limit, **options)
            is_array = isinstance(env.observation_space, gym.spaces.Box)
            is_scalar = env.observation_space.shape == ()
            return env if is_array and not is_scalar else gym.wrappers.FlattenObservation(env)

        self._vector = gym.vector.SyncVectorEnv(
            [make_one] * len(seeds), autoreset_mode=gym.vector.AutoresetMode.DISABLED
        )
        obs: Any
        obs, info = self._vector.reset(seed=list(seeds))
        self._lives = info["lives"] if atari_protocol is not None and episodic_life else None
        spec = self._vector.envs[0].spec
        time_limit = time_limit or (spec.max_episode_steps if spec else None)
        is_atari = atari_protocol is not None
        super().__init__(obs, self._vector.single_action_space, time_limit, protocol, is_atari)

    def render(self) -> np.ndarray:
        return np.asarray(self._vector.envs[0].render())

    def close(self) -> None:
        self._vector.close()

    def _step(self, actions: np.ndarray) -> Outcome:
        if isinstance(self.action_space, gym.spaces.Discrete):
            actions = actions + self.action_space.start
        result: tuple[Any, ...] = self._vector.step(actions)
        next_obs, rewards, terminated, truncated, info = result
        game_over = terminated | truncated
        obs = next_obs
        if game_over.any():
            obs, _ = self._vector.reset(options={"reset_mask": game_over})
        if self._lives is not None:
            # As in envpool, the last life is lost only when the game is over.
            terminated = terminated | ((info["lives"] > 0) & (info["lives"] < self._lives))
            self._lives = np.where(game_over, 0, info["lives"])
        return Outcome(next_obs, rewards, terminated, truncated, game_over, obs)


def _stacked_atari(env_id: str, **options: Any) -> gym.Env:
    size = (atari.FRAME_SIZE, atari.FRAME_SIZE)
    env = gym.wrappers.TransformObservation(
        gym.make(env_id, obs_type="grayscale", **options),
        lambda screen: np.asarray(Image.fromarray(screen).resize(size, Image.Resampling.BOX)),
        gym.spaces.Box(0, 255, size, np.uint8),
    )
    return gym.wrappers.FrameStackObservation(env, atari.STACK)
