"""What each spelling of an Atari id means."""

from typing import Any, NamedTuple

MAX_FRAMES = 108_000  # half an hour of play
FRAME_SIZE = (84, 84)
STACK = 4
SEED_PERIOD = 3_000  # rounds; a new seed loads the game again, which takes as long as 250 steps


class Protocol(NamedTuple):
    sticky: float  # chance that the console repeats the previous action, each frame
    random_start: bool = False  # up to 30 no-ops, then FIRE
    frame_skip: int | None = 4  # None for 2 to 4 at random, which only ale-py can do
    frame_size: tuple[int, int] = FRAME_SIZE
    stack: int = STACK

    def start_options(self) -> dict[str, Any]:
        """In envpool's words. A `noop_max` of 1 plays none, and 0 crashes envpool."""
        return {"noop_max": 30 if self.random_start else 1, "use_fire_reset": self.random_start}

    def describe(self, game: str, episodic_life: bool, library: str, used: dict[str, Any]) -> str:
        """`used` has the `start_options` and the library's own, as --env-kwargs leaves them."""
        skip = f"{self.frame_skip}, max-pooled"
        if self.frame_skip is None:
            skip = _ale_py_skip(used.get("frameskip", (2, 5)))
        when = "each start" if library == "envpool" else "the start of each game"
        presses = [f"up to {used['noop_max']} no-ops"] if used["noop_max"] > 1 else []
        presses += ["FIRE"] if used["use_fire_reset"] else []
        opening = f"{' and '.join(presses)} at {when}" if presses else "fixed start"
        is_grey = used.get("gray_scale", True) and used.get("obs_type") != "rgb"
        height, width = self.frame_size
        return (
            f"{game} on {library}: "
            f"sticky actions {self.sticky or 'off'}; frame skip {skip}; {opening}; "
            f"a lost life {'ends' if episodic_life else 'does not end'} the episode; "
            f"{self.stack} {'grey' if is_grey else 'colour'} {height}x{width} frames"
        )


def _ale_py_skip(frameskip: int | tuple[int, int]) -> str:
    if isinstance(frameskip, int):
        return str(frameskip)
    return f"{frameskip[0]} to {frameskip[1] - 1} at random"


def spellings(game: str) -> dict[str, Protocol]:
    fixed_skip = 3 if game == "SpaceInvaders" else 4  # Gym's rule: at 4 its lasers cannot be seen
    return {
        f"{game}NoFrameskip-v4": Protocol(0, random_start=True),
        f"{game}NoFrameskip-v0": Protocol(0.25, random_start=True),
        f"{game}-v5": Protocol(0, random_start=True),
        f"ALE/{game}-v5": Protocol(0.25),
        f"ALE/{game.replace('3d', '3D')}-v5": Protocol(0.25),  # ALE's own TicTacToe3D
        f"{game}Deterministic-v4": Protocol(0, frame_skip=fixed_skip),
        f"{game}Deterministic-v0": Protocol(0.25, frame_skip=fixed_skip),
        f"{game}-v4": Protocol(0, frame_skip=None),
        f"{game}-v0": Protocol(0.25, frame_skip=None),
    }
