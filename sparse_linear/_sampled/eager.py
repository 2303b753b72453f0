"""The losses and the top-k read their arguments on the host, which no graph can repeat."""

from sparse_linear._core import streams
from sparse_linear._core.private import is_exporting, is_tracing


def refuse_graphs(what: str, way_out: str) -> None:
    if is_exporting() or is_tracing() or streams.is_capturing():
        raise RuntimeError(
            f"{what} cannot be captured, traced or exported, since its work depends on the numbers "
            f"in its arguments. {way_out}"
        )
