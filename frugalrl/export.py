"""--export: the greedy policy as an ONNX file, from raw observations to actions."""

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from frugalrl import files
from frugalrl.algorithm import Policy, reset_carry
from frugalrl.envs.spec import MASK_KEY, ArraySpec
from frugalrl.envs.translate import Named, Translator
from frugalrl.errors import UsageError
from frugalrl.evaluate import Trained
from frugalrl.terminal import say

CHECKED_STEPS, TOLERANCE = 100, 1e-4
OBSERVATION, ACTION, STARTS = "observation", "action", "episode_start"


def check_path(file: str) -> Path:
    path = files.typed_path(file)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise UsageError(f"--export {file}: name a file that ends in .onnx")
    if not (find_spec("jax2onnx") and find_spec("onnxruntime")):
        raise UsageError('--export needs the onnx extra: pip install -e ".[onnx]"')
    if path.exists() and not _is_an_export(path):
        raise UsageError(f"--export {file}: that file is no earlier export. Name another.")
    return path


def write(trained: Trained, path: Path) -> None:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    greedy = Greedy(trained)
    exported = _converted(greedy).SerializeToString()
    gap = _check(exported, greedy)
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, exported)
    lines = [f"Wrote {path}. In ONNX Runtime, {CHECKED_STEPS} actions differ by {gap:.1g} at most."]
    for side, specs in {"Input": greedy.inputs, "Output": greedy.outputs}.items():
        for name, spec in specs.items():
            shape = ", ".join(map(str, ["batch", *spec.shape]))
            note = ", after --frame-size and --frame-stack" * (name in greedy.translator.framed)
            lines.append(f"  {side} {name}: {np.dtype(spec.dtype)} [{shape}]{note}")
    say("\n".join(lines))


class Greedy:
    """The policy and all around it as one pure function of named arrays."""

    def __init__(self, trained: Trained) -> None:
        if not (trained.envs and trained.algorithm.policy):
            raise UsageError("--export: the script's Algorithm needs `make_envs` and `policy`")
        self.envs, self.translator = trained.envs, Translator(trained.envs)
        policy = Policy(trained.algorithm, trained.args)
        self.act = partial(policy.act, sample=False) if policy.takes_sample else policy.act
        self.init_carry = policy.init_carry
        self.model, self._normalizer = trained.model, trained.envs.normalizer()

        self._first, self._structure = jax.tree.flatten(policy.init_carry(1))
        kept = [index for index, leaf in enumerate(self._first) if np.size(leaf)]
        self._carries = {f"carry.{index}" if kept[1:] else "carry": index for index in kept}
        carries = {
            name: ArraySpec(self._first[index].shape[1:], self._first[index].dtype)
            for name, index in self._carries.items()
        }
        self.memory = carries | ({STARTS: ArraySpec((), bool)} if carries else {})
        self.inputs = self.translator.prepared | self._before_normalizer() | self.memory
        self.outputs = {
            ".".join([ACTION, *map(str, keys)]): spec
            for keys, spec in self.translator.action_parts.items()
        }
        self.outputs |= {f"next_{name}": spec for name, spec in carries.items()}
        if self.outputs.keys() & self.inputs.keys():  # ONNX allows each name once
            self.outputs = {f"output.{name}": spec for name, spec in self.outputs.items()}

    def __call__(self, named: Named, key: Any) -> list[Any]:
        """For a batch of one."""
        carry = list(self._first)
        for name, index in self._carries.items():
            carry[index] = jnp.where(named[STARTS][0], carry[index], named[name])
        obs = self.observed(named)
        tree = jax.tree.unflatten(self._structure, carry)
        actions, carry = self.act(self.model, obs, key, tree)
        leaves = jax.tree.leaves(carry)
        return self.translator.decode_parts(actions) + [leaves[i] for i in self._carries.values()]

    def observed(self, named: Named) -> Any:
        if self._normalizer:
            named = named | {OBSERVATION: self._normalizer(named[OBSERVATION][0])[None]}
        return self.translator.convert(named)

    def _before_normalizer(self) -> dict[str, ArraySpec]:
        if self._normalizer is None:
            return {}
        space, obstacle = self._normalizer.space, self._normalizer.obstacle
        is_one_array = OBSERVATION in self.translator.prepared and space.shape is not None
        if obstacle or self.translator.framed or not is_one_array:
            raise UsageError(
                "--export: a file can hold a wrapper's running statistics only for a lone array, "
                f"and with nothing after them such as {obstacle or '--frame-size or --frame-stack'}"
            )
        return {OBSERVATION: ArraySpec(space.shape or (), np.dtype(space.dtype))}


def _is_an_export(path: Path) -> bool:
    import onnx
    from google.protobuf.message import DecodeError

    with suppress(DecodeError):
        graph = onnx.load(path, load_external_data=False).graph
        return graph.name == "policy" and ACTION in graph.output[0].name.split(".")
    return False


def _converted(greedy: Greedy) -> Any:
    """Traced for one observation and then mapped, as scripts ask for a batch's `len`."""
    narrow = jax.dtypes.canonicalize_dtype
    row = {name: jnp.zeros((1, *x.shape), narrow(x.dtype)) for name, x in greedy.inputs.items()}
    program = _without_max_pools(_without_empty_parts(_traced(greedy, row)))

    def of_one(*arrays: Any) -> list[Any]:
        named = {name: array[None] for name, array in zip(row, arrays, strict=True)}
        outputs = jax.extend.core.jaxpr_as_fun(program)(*jax.tree.leaves(named))
        return [output[0] for output in outputs]

    shapes = [jax.ShapeDtypeStruct(("batch", *x.shape[1:]), x.dtype) for x in row.values()]
    for library in ("jax2onnx", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    try:
        import jax2onnx

        model = jax2onnx.to_onnx(jax.vmap(of_one), shapes)
    except Exception as error:  # it has many kinds
        raise UsageError(f"--export: jax2onnx cannot convert this policy: {error}") from error
    return _with_own_names_and_types(model, greedy.inputs, greedy.outputs)


def _traced(greedy: Greedy, row: Named) -> Any:
    # A wrapper that clips after a normaliser is common, and np.clip does not take JAX's values.
    clipping = mock.patch.object(np, "clip", jnp.clip)
    with warnings.catch_warnings(), jax.numpy_rank_promotion("allow"), jax.disable_jit(), clipping:
        warnings.filterwarnings("ignore", "Explicitly requested dtype")  # 64 bits come later
        try:
            jax.eval_shape(greedy, row, jax.random.key(0))
        except jax.errors.JAXTypeError as error:
            raise UsageError(
                "--export: the policy, each map_obs and each wrapper after a normaliser must work "
                "under jax.jit, with no NumPy function on the observations. "
                + str(error).splitlines()[0]
            ) from error
        try:
            return jax.make_jaxpr(greedy)(row, None)
        except (TypeError, AttributeError) as error:
            raise UsageError(
                "--export: this policy draws random numbers, which a file cannot. Use a script "
                "whose policy takes sample=False, and then leaves its key alone."
            ) from error


def _without_empty_parts(program: Any) -> Any:
    """Such as the vector beside a lone image. ONNX's Reshape reads a 0 as "no change"."""

    def mended(equation: Any) -> Any:
        parts = [part for part in equation.invars if equation.primitive.name == "concatenate"]
        filled = [part for part in parts if part.aval.size]
        return equation.replace(invars=filled) if filled else equation

    equations = list(map(mended, program.jaxpr.eqns))
    return program.replace(jaxpr=program.jaxpr.replace(eqns=equations))


def _without_max_pools(program: Any) -> Any:
    """jax2onnx would pool over all of an array's axes, and ONNX Runtime takes three at most."""

    def mended(equation: Any) -> list[Any]:
        if equation.primitive.name != "reduce_window_max":
            return [equation]
        settings, result = equation.params, equation.outvars[0].aval
        if max(settings["base_dilation"] + settings["window_dilation"]) > 1:
            return [equation]

        def max_of_windows(x: jax.Array) -> jax.Array:
            windows = settings["window_dimensions"], settings["window_strides"], settings["padding"]
            for axis, (size, stride, (before, _)) in enumerate(zip(*windows, strict=True)):
                if size > 1 or stride > 1:
                    starts = jnp.arange(result.shape[axis]) * stride - before
                    # For a maximum, the edge once more is as good as padding.
                    places = jnp.clip(
                        starts[:, None] + jnp.arange(size)[None], 0, x.shape[axis] - 1
                    )
                    x = jnp.take(x, places, axis, mode="clip").max(axis + 1)
            return x

        return _inlined(max_of_windows, equation) or [equation]

    equations = [new for old in program.jaxpr.eqns for new in mended(old)]
    return program.replace(jaxpr=program.jaxpr.replace(eqns=equations))


def _inlined(function: Any, equation: Any) -> list[Any]:
    """Its equations, in the place of this one. With JAX 0.12, jax2onnx cannot convert a jit."""
    with jax.disable_jit():
        inner = jax.make_jaxpr(function)(*(x.aval for x in equation.invars)).jaxpr
    ends = zip(inner.invars + inner.outvars, equation.invars + equation.outvars, strict=True)
    outer = {id(inside): outside for inside, outside in ends}

    def renamed(variables: list[Any]) -> list[Any]:
        return [outer.get(id(variable), variable) for variable in variables]

    return [e.replace(invars=renamed(e.invars), outvars=renamed(e.outvars)) for e in inner.eqns]


def _with_own_names_and_types(
    model: Any, inputs: dict[str, ArraySpec], outputs: dict[str, ArraySpec]
) -> Any:
    """JAX computes in 32 bits, and environments often use 64."""
    from onnx import helper

    def described(name: str, spec: ArraySpec) -> Any:
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype))
        return helper.make_tensor_value_info(name, kind, ["batch", *spec.shape])

    def cast(source: Any, target: Any) -> Any:
        kind = target.type.tensor_type.elem_type
        return helper.make_node("Cast", [source.name], [target.name], to=kind)

    graph = model.graph
    ins, outs = ([described(*pair) for pair in side.items()] for side in (inputs, outputs))
    before = [cast(outer, inner) for outer, inner in zip(ins, graph.input, strict=True)]
    after = [cast(inner, outer) for inner, outer in zip(graph.output, outs, strict=True)]
    nodes = [*before, *graph.node, *after]
    graph.CopyFrom(helper.make_graph(nodes, "policy", ins, outs, graph.initializer))
    return model


def _check(exported: bytes, greedy: Greedy) -> float:
    """The largest gap to the script's own actions, step by step and as one batch."""
    import onnxruntime

    onnxruntime.set_default_logger_severity(3)  # errors
    try:
        session = onnxruntime.InferenceSession(exported, providers=["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        raise UsageError(f"--export: ONNX Runtime cannot run this policy: {error}") from error
    rows, wanted, found = [], [], []
    num_parts = len(greedy.translator.action_parts)
    memory = {name: spec.zeros(1) for name, spec in greedy.memory.items()}
    carry = first = greedy.init_carry(1)
    for step, named in enumerate(_made_up_observations(greedy)):
        starts = np.array([step % 25 == 0])
        named |= memory | ({STARTS: starts} if memory else {})
        rows.append(named)
        outputs = session.run(None, named)
        memory = dict(zip(memory, outputs[num_parts:], strict=False))
        found.append(_side_by_side(outputs[:num_parts]))
        carry = reset_carry(first, carry, starts)
        own, carry = greedy.act(greedy.model, greedy.observed(named), jax.random.key(0), carry)
        wanted.append(_side_by_side(greedy.translator.decode_parts(np.array(own))))
    batch = {name: np.concatenate([row[name] for row in rows]) for name in greedy.inputs}
    both = np.array([np.concatenate(found), _side_by_side(session.run(None, batch)[:num_parts])])
    gaps = np.abs(both - np.concatenate(wanted))
    if not (gaps <= TOLERANCE * np.maximum(1, np.abs(both))).all():
        raise UsageError(
            f"--export: in ONNX Runtime the actions differ from the script's by up to "
            f"{gaps.max():.2g}, so no file was written"
        )
    return float(gaps.max())


def _side_by_side(batches: list[Any]) -> np.ndarray:
    return np.hstack([batch.reshape(len(batch), -1) for batch in batches], dtype=float)


def _made_up_observations(greedy: Greedy) -> Iterator[Named]:
    """Near the first one, as the environment may be a robot that no check should move."""
    rng, first = np.random.default_rng(0), greedy.translator.first(greedy.envs)
    if normalizer := greedy.envs.normalizer():
        first[OBSERVATION] = normalizer.typical()[None]
    spaces = greedy.translator.spaces

    def varied(name: str, array: np.ndarray) -> np.ndarray:
        if name == MASK_KEY:
            return array | (rng.random(array.shape) < 0.5)
        if greedy.inputs[name].dtype in (np.float16, np.float32, np.float64):
            return array + rng.normal(size=array.shape) * (0.3 + 0.003 * np.abs(array))
        if name in greedy.translator.framed or isinstance(spaces[name], gym.spaces.Box):
            return rng.permuted(array.ravel()).reshape(array.shape)
        spaces[name].seed(int(rng.integers(2**31)))
        return np.array([spaces[name].sample()])

    for _ in range(CHECKED_STEPS):
        yield {name: varied(name, x).astype(greedy.inputs[name].dtype) for name, x in first.items()}
