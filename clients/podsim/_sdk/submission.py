"""Turns a step function, its state and its data into the messages that submit a job."""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from chip_worker.hardware import Chip
from pod_proto import channels
from pod_proto.checkpoints import Checkpoint
from pod_proto.compiler_pb2 import MeshAxis
from pod_proto.job_pb2 import JobArray, JobSpec
from pod_proto.pod_pb2 import Submission
from pod_proto.program_pb2 import ArrayType
from podsim._errors import PodsimError
from podsim._jax import patches, target, trees
from podsim._sdk import estimates
from podsim._sdk.rules import resolve_rules


@dataclasses.dataclass(frozen=True)
class _Leaf:
    """An argument. Keys cross the program's border as their data."""

    array: Any
    type: jax.ShapeDtypeStruct
    key_implementation: str = ""

    @classmethod
    def of(cls, leaf: Any, where: str) -> "_Leaf":
        if trees.is_key(leaf) and isinstance(leaf, jax.Array):
            plain = cls.of(jax.random.key_data(leaf), where)
            return dataclasses.replace(plain, key_implementation=str(jax.random.key_impl(leaf)))
        if isinstance(leaf, jax.ShapeDtypeStruct):  # It will do for a plan.
            if not trees.is_key(leaf):
                return cls(leaf, jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
            plain = cls.of(jax.eval_shape(jax.random.key_data, leaf), where)
            names: list[str] = []
            jax.eval_shape(lambda key: names.append(str(jax.random.key_impl(key))), leaf)
            return dataclasses.replace(plain, key_implementation=names[0])
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex):
            raise PodsimError(f"{where} is a {type(leaf).__name__}, and must be an array.")
        if isinstance(leaf, np.ndarray | np.generic):
            dtype = jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))
            if not jnp.issubdtype(dtype, np.number) and dtype.kind != "b":
                raise PodsimError(f"{where} is of {leaf.dtype}, and must hold numbers.")
            return cls(leaf, jax.ShapeDtypeStruct(leaf.shape, dtype))
        try:
            seen = jax.typeof(leaf)
        except OverflowError:
            raise _out_of_range(where, leaf, jax.dtypes.canonicalize_dtype(int)) from None
        return cls(leaf, jax.ShapeDtypeStruct(seen.shape, seen.dtype, weak_type=seen.weak_type))

    def wrap(self, argument: Any) -> Any:
        name = self.key_implementation
        return jax.random.wrap_key_data(argument, impl=name) if name else argument

    def type_name(self) -> str:
        return _stored_type_name(self.type, self.key_implementation)

    def pieces(self, where: str) -> Iterator[bytes]:
        if isinstance(self.array, jax.ShapeDtypeStruct):
            raise PodsimError(f"{where} is {self.array}, which has no values.")
        if np.ma.is_masked(self.array):
            raise PodsimError(
                f"{where} is a masked array, and a TPU would compute with the values that it "
                "hides. Pass its .filled(value), and the mask as an array of its own."
            )
        dtype = self.type.dtype
        for piece in _pieces(np.asarray(self.array)):
            sent = piece.astype(dtype, copy=False)
            if (
                dtype.kind in "iu"
                and dtype != piece.dtype
                and (wrapped := piece[sent != piece]).size
            ):
                raise _out_of_range(where, wrapped[0], dtype)
            yield sent.tobytes()

    def describe(self, path: str) -> JobArray:
        kind = ArrayType(dtype=self.type.dtype.name, shape=self.type.shape)
        return JobArray(path=path, type=kind, key_implementation=self.key_implementation)


class Request:
    def __init__(self, state: Any, data: Any) -> None:
        leaves, self.structure = trees.flatten(state, "state")
        self.state = {path: _Leaf.of(x, f"The state's {path}") for path, x in leaves.items()}
        leaves, self._data_structure = trees.flatten(data, "data")
        self._data = {path: _Leaf.of(x, f"The data's {path}") for path, x in leaves.items()}
        if not self.state:
            raise PodsimError("The state has no arrays, so there is nothing to train.")
        if not self._data:
            raise PodsimError("There is no data. Give arrays whose first axis is examples.")
        if scalars := [path for path, leaf in self._data.items() if not leaf.type.shape]:
            raise PodsimError(
                f"The data's {scalars[0]} is a scalar, and needs a first axis of examples. "
                "A list is a pytree: pass np.asarray of it."
            )
        self.spec = JobSpec(
            state=[leaf.describe(path) for path, leaf in self.state.items()],
            data=[leaf.describe(path) for path, leaf in self._data.items()],
        )
        self._module = b""

    def set_options(self, name: Any, strategy: Any, rules: Any, **counts: Any) -> None:
        for option, value in counts.items():
            setattr(self.spec, option, _count(option, value, 0 if option == "seed" else 1, 1 << 63))
        if not isinstance(name, str):
            raise PodsimError(f"name must be text, not {name!r}.")
        self.spec.name = name.encode(errors="backslashreplace").decode()
        if isinstance(strategy, Mapping):
            self.spec.strategy = "mesh"
            for axis, size in strategy.items():
                size = _count(f"The mesh axis {axis!r}", size, 1, 1 << 31)
                self.spec.mesh.append(MeshAxis(name=str(axis), size=size))
        else:
            self.spec.strategy = str(strategy)
        ranks = {path: len(leaf.type.shape) for path, leaf in self.state.items()}
        for at, split in resolve_rules(rules, ranks).items():
            self.spec.rules[at].CopyFrom(split)

    def resume(self, checkpoint: Checkpoint) -> None:
        """The state that was given then only says what the checkpoint has to hold."""
        ours = {path: leaf.type_name() for path, leaf in self.state.items()}
        theirs = {
            path: _stored_type_name(array, checkpoint.key_implementations.get(path, ""))
            for path, array in checkpoint.arrays.items()
        }
        if differences := _differences(ours, theirs, "in `state`", "in the checkpoint"):
            raise PodsimError(f"The state differs from that of the job to resume: {differences}.")
        for path, array in checkpoint.arrays.items():
            self.state[path] = dataclasses.replace(self.state[path], array=array)
        self.spec.steps_done = checkpoint.step

    def export(self, step: Callable[[Any, Any], Any], chip: Chip) -> None:
        """Traces `step` as a function from flat arrays to flat arrays."""
        leaves, count = [*self.state.values(), *self._data.values()], len(self.state)

        def flat(*arguments: Any) -> list[Any]:
            wrapped = [leaf.wrap(x) for leaf, x in zip(leaves, arguments, strict=True)]
            state = jax.tree.unflatten(self.structure, wrapped[:count])
            # The step may change its argument in place, so this is read first.
            before = dict(zip(self.state, map(_type_name, wrapped), strict=False))
            result = step(state, jax.tree.unflatten(self._data_structure, wrapped[count:]))
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise PodsimError(
                    f"The step must return (state, metrics), not {jax.tree.structure(result)}."
                )
            metrics = _metrics(result[1])
            self.spec.metrics[:] = list(metrics)
            return self._same_state(before, result[0]) + list(metrics.values())

        flat.__name__ = str(getattr(step, "__name__", "step"))
        batch = [
            jax.ShapeDtypeStruct((self.spec.batch_size, *leaf.type.shape[1:]), leaf.type.dtype)
            for leaf in self._data.values()
        ]
        types = [leaf.type for leaf in self.state.values()] + batch
        with patches.embedding_constants(), target.lowering_for(chip):
            self._module, _ = estimates.lower(jax.jit(flat, keep_unused=True), types)
        if patches.CALLBACK_TARGET in self._module:
            raise PodsimError(
                "The step has a host callback, such as jax.debug.print, and a job outlives the "
                "process that would run it. Return the value as a metric instead."
            )

    def _same_state(self, before: dict[str, str], state: Any) -> list[Any]:
        leaves, structure = trees.flatten(state, "state")
        after = {path: _type_name(leaf) for path, leaf in leaves.items()}
        differences = _differences(before, after, "going in", "coming out")
        if differences or structure != self.structure:
            raise PodsimError(
                "The step's output state differs from its input, so it cannot be fed back: "
                f"{differences or f'{self.structure} goes in and {structure} comes out'}. "
                "Return the same structure, shapes and types."
            )
        return [jax.random.key_data(x) if trees.is_key(x) else x for x in leaves.values()]

    def messages(self) -> Iterator[Submission]:
        yield Submission(spec=self.spec, module=self._module)
        for kind, leaves in (("state", self.state), ("data", self._data)):
            for path, leaf in leaves.items():
                yield from (Submission(data=x) for x in leaf.pieces(f"The {kind}'s {path}"))


def _pieces(array: Any) -> Iterator[Any]:
    """Views, in row-major order, so that a memory-mapped array is never read whole."""
    if array.nbytes <= channels.PIECE_BYTES:
        yield array
    elif rows := channels.PIECE_BYTES // array[0].nbytes:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))
    else:
        yield from (piece for row in array for piece in _pieces(row))


def _count(name: str, value: Any, least: int, beyond: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not least <= value < beyond:
        raise PodsimError(f"{name} must be a whole number from {least} up, not {value!r}.")
    return operator.index(value)


def _type_name(leaf: Any) -> str:
    try:
        seen = leaf if hasattr(leaf, "dtype") else jax.typeof(leaf)
    except TypeError:
        return f"a {type(leaf).__name__}"
    return f"{jax.dtypes.canonicalize_dtype(seen.dtype, True)}[{','.join(map(str, seen.shape))}]"


def _stored_type_name(array: Any, key_implementation: str) -> str:
    """Keys of different implementations may have the same data, and give different numbers."""
    if key_implementation:
        return f"{key_implementation} keys in {_type_name(array)}"
    return _type_name(array)


def _out_of_range(where: str, value: Any, dtype: Any) -> PodsimError:
    return PodsimError(
        f"{where} holds {value}, which does not fit in the {dtype} that JAX makes of it. Turn "
        "jax_enable_x64 on, or convert it yourself."
    )


def _differences(ours: dict[str, str], theirs: dict[str, str], here: str, there: str) -> str:
    return trees.listed(
        [
            f"{path} is {ours.get(path, 'absent')} {here} and {theirs.get(path, 'absent')} {there}"
            for path in ours | theirs
            if ours.get(path) != theirs.get(path)
        ]
    )


def _metrics(tree: Any) -> dict[str, Any]:
    metrics, _ = trees.flatten(tree, "loss")
    for name, value in metrics.items():
        is_number = isinstance(value, jax.Array | np.ndarray | np.generic | int | float)
        if not is_number or trees.is_key(value) or np.shape(value) or np.iscomplexobj(value):
            raise PodsimError(
                f"The metric {name!r} is {_type_name(value)}, and must be a real scalar. "
                "Reduce it, for instance with .mean(), or keep it in the state."
            )
    return metrics
