"""The values that an estimate knows: small arrays that derive from no large one.

Scripts count, index and loop by these, so zeros in their place would make another program. `needs`
says what each value is made from, `values` computes it with the chip's own ops, and `control`
follows the loops and branches that such values decide.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from chip_worker.ir import dtypes, encoding
from chip_worker.ir.program import Value
from chip_worker.ops import arithmetic, inlining
from pod_controller.compiler.small_values.control import Tally, follow
from pod_controller.compiler.small_values.values import Copies, Evaluator, entering
from pod_proto import marks
from pod_proto.compiler_pb2 import Compiled, Port

_MOST_FLOATS = 1 << 16  # Larger arrays of floats are weights and data, and not masks.

# In the units of `Evaluator`, of which a core does about a billion in a second. A program that a
# script calls again and again soon has only the first, so it cannot make the estimate slow.
_WORK_FOR_EACH_EXECUTION = 1 << 24
_WORK_IN_RESERVE = 1 << 29


def is_small(value: Value) -> bool:
    if dtypes.kind(value.dtype) in "biu":
        return value.numpy_bytes <= marks.MOST_KNOWN_BYTES
    return value.size <= _MOST_FLOATS


class SmallValues:
    """Works out what can be known of one program, each time that it is executed."""

    def __init__(self, compiled: Compiled) -> None:
        self.parameters = _small_places(compiled.parameters)
        self._parts = compiled.parts
        self._is_ieee = compiled.is_ieee
        self._main = inlining.inline(encoding.decode(compiled.program))
        self._evaluator = Evaluator(len(compiled.devices), compiled.memory.vmem_bytes)
        self._reserve = _WORK_IN_RESERVE

        def priority(at: int) -> tuple[bool, int]:
            """Counters and keys come before what might use up the work."""
            value = self._main.results[at]
            return dtypes.kind(value.dtype) not in "biu", value.size

        self._results = sorted(_small_places(compiled.results), key=priority)

    def tally(self, arguments: Mapping[int, Copies]) -> Tally:
        """Which of its loops and branches run, and how often."""
        with self._working():
            return follow(self._main, entering(self._main, arguments), self._evaluator, self._parts)

    def results(self, arguments: Mapping[int, Copies]) -> dict[int, Copies]:
        main = self._main
        wanted = {at: main.results[at] for at in self._results}
        with self._working():
            return self._evaluator.those_known(main, entering(main, arguments), wanted)

    @contextlib.contextmanager
    def _working(self) -> Iterator[None]:
        self._evaluator.work_left = _WORK_FOR_EACH_EXECUTION + self._reserve
        with arithmetic.computing(is_ieee=self._is_ieee):
            yield
        self._reserve = min(self._reserve, self._evaluator.work_left)


def _small_places(ports: Sequence[Port]) -> list[int]:
    return [at for at, port in enumerate(ports) if is_small(encoding.decode_type(port.whole))]
