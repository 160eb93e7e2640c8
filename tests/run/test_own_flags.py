"""The flags that a user adds to a copy of a script."""

import warnings
from dataclasses import dataclass, field
from typing import Literal

import pytest

import frugalrl
from frugalrl import UsageError
from frugalrl.command_line import read_args


@dataclass(frozen=True, kw_only=True)
class Plain(frugalrl.RunArgs):
    env_id: str = "Mine"
    total_timesteps: int = 1
    low: int = 0  # the least
    # The most, which is
    # never below the least.
    high: int = 5

    # Noise
    kind: Literal["pink", "white"] | None = None
    """its colour"""

    def __post_init__(self):
        if self.low > self.high:
            raise ValueError("low must not exceed high")
        if self.kind == "pink":
            warnings.warn("pink is slow", stacklevel=1)


@dataclass(frozen=True)
class Network:
    width: int = 8


@dataclass(frozen=True, kw_only=True)
class Rare(Plain):
    betas: tuple[float, float] = (0.9, 0.99)
    network: Network = field(default_factory=Network)


def test_the_checks_of_args_speak_for_themselves():
    with pytest.raises(UsageError, match="low must not exceed high"):
        read_args(Plain, {}, ["--low", "9"])
    with pytest.warns(UserWarning, match="pink is slow"):
        read_args(Plain, {}, ["--kind", "pink"])


def test_comments_serve_as_help_and_as_headings(capsys):
    with pytest.raises(SystemExit):
        read_args(Plain, {}, ["--help"])
    text = " ".join(capsys.readouterr().out.split())
    assert "[FLAGS] The algorithm: --env-id" in text
    assert "--low the least (default: 0) --high The most, which is never below the least." in text
    assert "Noise: --kind its colour; one of pink, white, or None" in text


@pytest.mark.parametrize("flags", ["--help", "--betas 0.5", "--network.width wide"])
def test_tyro_explains_the_rarer_types(flags, capsys):
    assert read_args(Rare, {}, ["--network.width", "1e3"]).network.width == 1000
    with pytest.raises(SystemExit):
        read_args(Rare, {}, flags.split())
    assert flags.replace("--help", "--network.width").split()[0] in "".join(capsys.readouterr())
