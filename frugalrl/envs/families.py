"""envpool's families of tasks. Each is loaded only when an id asks for it."""

import functools
import importlib
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import ModuleType
from typing import Any

from frugalrl.errors import UsageError

# How the ids of each family begin. An id that fits none is looked for in all.
FAMILIES = {
    "atari": r"[A-Za-z0-9]+-v5",
    "classic_control": r"(phys2d/)?(CartPole|Pendulum|MountainCar(Continuous)?|Acrobot)-",
    "box2d": r"CarRacing|BipedalWalker|LunarLander",
    "toy_text": r"(tabular/)?(Catch|FrozenLake|Taxi|NChain|CliffWalking|Blackjack)",
    "mujoco.gym": r"(Ant|HalfCheetah|Hopper|Humanoid(Standup)?|Inverted\w+|Pusher|Reacher|Swimmer"
    r"|Walker2d)-",
    "mujoco.dmc": r"(Acrobot|BallInCup|Cartpole|Cheetah|Dog|Finger|Fish|Hopper|Humanoid|Lqr"
    r"|Manipulator|Pendulum|PointMass|Quadruped|Reacher|Stacker|Swimmer|Walker)[A-Z]\w*-v1",
    "mujoco.robotics": r"Fetch|Hand|Adroit|PointMaze|FrankaKitchen",
    "mujoco.metaworld": r"MetaWorld/",
    "mujoco.myosuite": r"[mM]yo|motor",
    "mujoco.playground": r"MuJoCoPlayground/|Aero|Aloha|Apollo|Barkour|Berkeley|G1|Go1[A-Z]"
    r"|H1|Leap[A-Z]|Op3|Panda|Spot|T1",
    "minigrid": r"MiniGrid-|BabyAI-",
    "gfootball": r"gfootball/",
    "highway": r"(?i:exit|highway|intersection|lane-?keeping|merge|parking|racetrack|roundabout"
    r"|two-?way|u-?turn)",
    "jumanji": r"Jumanji/|(BinPack|(Multi)?CVRP|Cleaner|Connector|FlatPack|Game2048|GraphColoring"
    r"|JobShop|Knapsack|LevelBasedForaging|MMST|Maze|Minesweeper|PacMan|RobotWarehouse|RubiksCube"
    r"|SearchAndRescue|SlidingTilePuzzle|Snake|Sokoban|Sudoku|TSP|Tetris)-",
    "procgen": r"[A-Z][a-z]+(Easy|Hard|Extreme|Memory|Exploration)-v0",
    "vizdoom": r"D\d[A-Z]|Basic|Cig|Deadly|Deathmatch|DefendThe|HealthGathering|MultiDuel|MyWayHome"
    r"|PredictPosition|RocketBasic|SimplerBasic|TakeCover|Vizdoom",
    "pgx": r"(Chinese)?Go\d+x|(TicTacToe|ConnectFour|Hex|Othello|\w+Poker|\w+Holdem|Play2048"
    r"|\w*Shogi|Backgammon|\w*Chess|\w+Mahjong)-v1",
}

# Where envpool's task is not the one of that name in Gymnasium.
DIFFERENCES = {
    "Humanoid-v4": "it observes zero contact forces",
    "HumanoidStandup-v4": "it observes zero contact forces, and rewards differ by up to 2",
    "Pendulum-v1": "it integrates the unclipped speed, as v0 does",
}

# The options that make it the same, where there are any.
CORRECTIONS = {task: {"post_constraint": True} for task in ("Humanoid-v4", "HumanoidStandup-v4")}

# Doom's maps for several players. envpool declares one player for them, and then crashes.
MULTIPLAYER_MAPS = ("Cig-v1", "MultiDuel-v1")

_DEBIAN_PACKAGES = {
    "libEGL": "libegl1 libopengl0",
    "libOpenGL": "libegl1 libopengl0",
    "libQt5": "libqt5gui5",
}


@functools.cache
def envpool() -> Any:
    """envpool with no family loaded. A plain import loads all: that takes 3 s and needs libEGL."""
    if "envpool" not in sys.modules:
        sys.modules["envpool.entry"] = ModuleType("envpool.entry")
        try:
            importlib.import_module("envpool")
        finally:
            del sys.modules["envpool.entry"]  # `import envpool.entry` still loads the rest
    return sys.modules["envpool"]


def family_ids(family: str) -> list[str]:
    """Load one family of environments, such as "atari" or "mujoco.gym", and list its ids."""
    specs = envpool().registration.registry.specs
    importlib.import_module(f"envpool.{family}.registration")
    return [task for task, (module, *_) in specs.items() if module == f"envpool.{family}"]


def likely_family(task: str, among: Iterable[str] = FAMILIES) -> str | None:
    """Loads only the families whose ids look like this one."""
    for family in among:
        try:
            if re.match(FAMILIES[family], task) and task in family_ids(family):
                return family
        except (ImportError, OSError) as error:
            raise missing_library(task, family, error) from error
    return None


def all_ids() -> dict[str, str]:
    """The family of each id, among the families that this machine can load."""
    ids: dict[str, str] = {}
    for family in FAMILIES:
        with suppress(ImportError, OSError):
            ids |= dict.fromkeys(family_ids(family), family)
    return ids


def missing_library(task: str, family: str, error: BaseException) -> UsageError:
    cause = str(error.__cause__ or error)
    message = f"--env-id {task}: envpool's {family} lacks a system library ({cause})"
    for library, packages in _DEBIAN_PACKAGES.items():
        if library in cause:
            return UsageError(f"{message}. On Debian or Ubuntu: apt-get install {packages}")
    return UsageError(message)
