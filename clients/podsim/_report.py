"""`podsim.Report`."""

import dataclasses
from typing import Any, Self

from pod_proto import report
from podsim._render import html
from podsim._render.summary import summarize


@dataclasses.dataclass(frozen=True)
class Report(report.Report):
    """What programs would cost on a real slice. All times are modelled. Print it for a summary.

    A notebook draws it.
    """

    _trace = b""  # It is no field, so that it is neither compared nor stored.

    def _with_trace(self, trace: bytes) -> Self:
        object.__setattr__(self, "_trace", trace)
        return self

    def _repr_html_(self) -> str:
        return html.render_for_notebook(self, self._trace)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        return summarize(self)
