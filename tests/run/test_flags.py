import re

import pytest
from helpers import ROOT, parse, run_script, train

from frugalrl import UsageError


@pytest.mark.parametrize(
    "flags",
    [
        "--buffer-size 2e6",
        "--buffer-size 2_000_000",
        "--buffer_size=2000000.0",
        "--buffer-size 2E+06",
    ],
)
def test_whole_numbers_as_people_type_them(flags):
    size = parse(flags).buffer_size
    assert size == 2_000_000
    assert type(size) is int


@pytest.mark.parametrize(
    ("flags", "value"),
    [
        ("--double-q", True),
        ("--double-q=True", True),
        ("--double_q true", True),
        ("--double_q=False", False),
        ("--no-double-q", False),
    ],
)
def test_switches_as_people_and_sweeps_type_them(flags, value):
    args = parse(f"{flags} --seed 0")
    assert (args.double_q, args.seed) == (value, 0)


@pytest.mark.parametrize(
    "flags",
    [
        "--buffer-size 0",
        "--buffer-size -1",
        "--buffer-size 1e12",
        "--learning-rate nan",
        "--learning-rate inf",
        "--learning-rate 0",
        "--gamma 1.5",
        "--seed -1",
        "--max-episode-steps 0",
        "--hidden-sizes 64 0",
        "--hidden-sizes 1,024",
        "--keep-checkpoints 0",
        "--checkpoint-seconds -1",
        "--conv-channels 16",
        "--preset desktop",
        "--preset laptop --evaluate run",
        "--exploration-steps 5 --preset cleanrl",
    ],
)
def test_value_out_of_range_names_the_flag(flags):
    with pytest.raises(UsageError, match=flags.split()[0]):
        parse(flags)


@pytest.mark.parametrize("value", ["2.5", "many", "nan", "1e999999999"])
def test_what_is_no_whole_number_names_the_flag(value):
    with pytest.raises(UsageError, match=f"--buffer-size {value}: .* takes a whole number"):
        parse(f"--seed 3 --buffer-size {value} --gamma 0.5")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gama 0.5", "--gama is not a flag. Nearest: --gamma"),
        ("--export a.onnx --loss l2 --evaluate_=x", "--loss takes one of huber, mse"),
        ("--frame-size wide", "--frame-size takes a list, with each value a whole number, or None"),
        ("--learning_rate", "--learning-rate takes a number"),
        ("Pong-v5", "Pong-v5 is not a flag"),
        ("--no-dueling yes", "--no-dueling yes"),
    ],
)
def test_a_mistyped_flag_is_an_exception_and_prints_nothing(flags, message, capsys):
    with pytest.raises(UsageError, match=message):
        parse(flags)
    assert capsys.readouterr() == ("", "")


def test_the_help_has_each_flag_once_and_opens_with_those_of_cleanrl(capsys):
    with pytest.raises(SystemExit) as exit:
        parse("--preset laptop --help")
    text = capsys.readouterr().out
    listed = re.findall(r"^ --(?!no-)([\w-]+)", text, re.MULTILINE)
    assert exit.value.code is None
    assert sorted(listed) == sorted(name.replace("_", "-") for name in vars(parse()))
    first_group = text.split("\n\n")[2]
    assert all(f" --{name} " in first_group for name in ("learning-rate", "gamma", "buffer-size"))
    assert "--conv-channels" not in first_group
    assert "(default: 0.98)" in first_group
    assert text.index("\nLogging:") < text.index("--track") < text.index("\nSeveral machines:")


@pytest.mark.parametrize(
    "flags",
    [
        "--frame-size 162 288",
        "--frame-size 162x288",
        "--frame_size='[162, 288]'",
        "--frame-size 162, 288",
        "--frame-size=162,288",
    ],
)
def test_lists_as_people_and_sweeps_type_them(flags):
    args = parse(f"{flags} --run-dir a,x")
    assert (args.frame_size, args.run_dir) == ((162, 288), "a,x")


def test_a_repeated_flag_of_words_loses_none():
    args = parse("--env-kwargs a=1 b=2 --seed 3 --env_kwargs=c=-4 --log-info x --env-kwargs d=")
    assert (args.env_kwargs, args.log_info) == (("a=1", "b=2", "c=-4", "d="), ("x",))
    assert args.seed == 3


def test_an_environments_argument_replaces_only_the_stored_one_of_its_key():
    train("--env-id user_envs:Settable --env-kwargs a=1 b=2 --total-timesteps 8 --eval-episodes 0")
    assert parse("--evaluate run --env-kwargs c=3 a=0").env_kwargs == ("a=0", "b=2", "c=3")
    assert parse("--run-dir run --env-kwargs b=2").env_kwargs == ("a=1", "b=2")
    assert parse("--evaluate run --env-kwargs").env_kwargs == ()


def test_flags_override_the_preset_on_either_side():
    args = parse("--num-envs 3 --preset=cleanrl --dueling")
    assert (args.num_envs, args.dueling, args.learning_starts) == (3, True, 80_000)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env-id Pongg-v5", "Nearest: Pong-v5"),
        ("--env-id Pendulum-v1", "needs discrete actions"),
        ("--env-id CartPole-v1 --resume-from 8", "no run to resume"),
        ("--env-id CartPole-v1 --num-envs 1e10", "--num-envs 10000000000 needs"),
        ("--evaluate nowhere", "nowhere: not a run's folder"),
        ("--env-id tiny_envs:Const-v0 --capture-video", "--capture-video"),
    ],
)
def test_bad_input_exits_2_with_a_message_and_writes_nothing(flags, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run_script(ROOT / "dqn_atari.py", flags)
    stderr = capsys.readouterr().err
    assert message in stderr
    assert "Traceback" not in stderr
    assert not list(tmp_path.iterdir())
