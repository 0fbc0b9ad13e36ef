"""`podsim.plan`: a user's own step, on the meshes of `strategy="auto"`."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from chip_worker.hardware import Slice, parse_slice
from pod_proto.pod_pb2 import PlanRequest
from podsim._errors import PodsimError
from podsim._frameworks import tensorflow
from podsim._plan import plans, search
from podsim._plan.plans import Plan
from podsim._plan.search import Mesh
from podsim._report import Report
from podsim._sdk import estimates, submission

_LARGEST_BATCH = 100_000_000  # That of a job.


def plan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    state: Any,
    batch: Any,
    *,
    slices: Iterable[str],
    num_slices: int = 1,
    prices: Mapping[str, float] | None = None,
) -> list[Plan]:
    """Every mesh of `strategy="auto"` that fits one of the slices, fastest first.

    Those with under 3% of their HBM free come last.

    Args:
        step, state: As for `Pod.submit`. Arrays may be `jax.ShapeDtypeStruct`s.
        batch: One batch. Each of its examples counts as a token.
        slices, num_slices: As for `launch`.
        prices: Dollars for a chip-hour, by generation, in place of podsim's own.

    Raises:
        PodsimError: Nothing fits, and the message says what would. Or the step is refused.
    """
    names = [slices] if isinstance(slices, str) else slices
    asked = list(dict.fromkeys(parse_slice(name, num_slices) for name in names))
    if not asked:
        raise PodsimError("Give at least one slice, as in slices=['v5e-64'].")
    with tensorflow.widths(step):
        step, state, batch = tensorflow.for_job(step, state, batch)
        work = _Step(step, submission.Request(state, batch))
        costs = plans.in_dollars(plans.prices_with(prices))
        return search.search(work, asked, lambda name: search.doublings(name, num_slices), costs)


class _Step:
    def __init__(self, step: Callable[..., Any], request: submission.Request) -> None:
        self._step, self._request = step, request
        self._examples = request.spec.data[0].type.shape[0]
        if not 1 <= self._examples <= _LARGEST_BATCH:
            raise PodsimError(
                f"The batch has {self._examples:,} examples, and must have from 1 to "
                f"{_LARGEST_BATCH:,}. Give one step's batch, with examples along its first axis, "
                "and not all the data."
            )

    def meshes(self, slice_: Slice) -> list[Mesh]:
        """Only the controller knows them, so one trial stands for them all."""
        return [{}]

    def plans(self, slice_: Slice, mesh: Mesh, prices: Mapping[str, float]) -> list[Plan]:
        found = self._reports(slice_, self._examples)
        fitting = ((mesh, report) for mesh, report in found if report.programs[0].fits)
        return [plans.describe(slice_, *each, self._examples, prices) for each in fitting]

    def nothing_fits(self, slices: Sequence[Slice], larger: Iterable[Slice]) -> search.NothingFits:
        def fits(slice_: Slice, size: int) -> bool:
            try:
                return any(search.has_room(report) for _, report in self._reports(slice_, size))
            except search.Unsuitable:
                return False

        return search.nothing_fits(slices, larger, self._examples, fits)

    def _reports(self, slice_: Slice, size: int) -> list[tuple[Mesh, Report]]:
        try:
            self._request.set_options("", "auto", None, batch_size=size)
            self._request.export(self._step, slice_.chip)
            client, message = estimates.client(), next(self._request.messages())
            query = PlanRequest(spec=message.spec, module=message.module, slice=slice_.to_json())
            rows = json.loads(client.call(client.stub.Plan, query, None).json)
        except PodsimError as error:
            raise search.Unsuitable(str(error)) from error
        return [(row["mesh"], Report._from_dict(row["report"])) for row in rows]
