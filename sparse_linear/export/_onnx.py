"""The ONNX nodes that check a batch and sum its rows. Importing this needs onnxscript."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from onnxscript import ir, opset18

op: Any = opset18  # its annotations describe scripts, and not graphs that are built by calls


def _checked_offsets(offsets: Any, indices: Any, values: Any, features: int) -> Any:
    """ONNX has no assertion, but no provider can subtract two numbers from three.

    Gather is no check: it wraps a negative index, and on a GPU it gives zeros for one past the end.
    A later Relu or ArgMax may swallow a NaN, and optimizers remove a Reshape that might fail.
    """
    zero, one, nnz, count = _integers(0), _integers(1), op.Shape(indices), op.Shape(values)
    ends = op.Gather(offsets, _integers(0, -1))
    pairs = [
        *((zero, offsets), (offsets, nnz)),  # joined, these pair each offset with the next
        *((ends, zero), (zero, nnz), (nnz, ends)),  # and these make the ends 0 and nnz
        *((nnz, count), (count, nnz), (one, op.Shape(offsets))),
    ]
    lower, upper = (op.Concat(*side, axis=0) for side in zip(*pairs, strict=True))
    comparisons = [(lower, upper), (zero, indices), (indices, _integers(features - 1))]
    faults = op.Concat(*(op.Greater(*pair) for pair in comparisons), axis=0)
    is_bad = op.ReduceMax(op.Cast(faults, to=ir.DataType.INT64))
    two_or_three = op.Slice(_integers(1, 2, 3), zero, op.Add(is_bad, _integers(2)))
    zeros = op.Sub(two_or_three, _integers(1, 2))
    zeros.producer().metadata_props[_NAME] = "an offset or a column is out of range"
    return op.Add(offsets, op.ReduceMax(zeros))


def _sum_rows(offsets: Any, indices: Any, values: Any, table: Any) -> Any:
    """A product of a vector and a matrix for each row. One row, a request, needs no loop."""

    def product(tape: Any, columns: Any, factors: Any) -> Any:
        rows = tape.op("Gather", [table, columns])
        if table.dtype != values.dtype:
            rows = tape.op("Cast", [rows], {"to": values.dtype})
        return tape.op("MatMul", [factors, rows])

    def one_row(tape: Any) -> Any:
        # The first offset is 0. Reading it keeps the check in a graph that always has one row.
        columns = tape.op("Add", [indices, tape.op("Gather", [offsets, zero])])
        return product(tape, columns, tape.op("Unsqueeze", [values, zero]))

    def each_row(tape: Any, start: Any, end: Any) -> Any:
        return product(tape, *(tape.op("Slice", [part, start, end]) for part in (indices, values)))

    def many_rows(tape: Any) -> Any:
        # Scan needs a row, so an empty one is put first.
        ends = tape.op("Unsqueeze", [offsets, one])
        starts = tape.op("Slice", [tape.op("Concat", [zero, offsets], {"axis": 0}), zero, size])
        bounds = [ir.val("", ir.DataType.INT64, [1]) for _ in range(2)]
        options = {"body": _graph(each_row, values.dtype, *bounds), "num_scan_inputs": 2}
        sums = tape.op("Scan", [tape.op("Unsqueeze", [starts, one]), ends], options)
        return tape.op("Slice", [sums, one, size])

    zero, one, size = _integers(0), _integers(1), op.Shape(offsets)
    return op.If(
        op.Equal(size, _integers(2)),
        then_branch=_graph(one_row, values.dtype),
        else_branch=_graph(many_rows, values.dtype),
    )


def _integers(*numbers: int) -> Any:
    return op.Constant(value_ints=numbers)


def _graph(body: Callable[..., Any], dtype: ir.DataType, *inputs: ir.Value) -> ir.Graph:
    tape = ir.tape.Tape()
    result = body(tape, *inputs)
    result.dtype = dtype
    for value in (*inputs, *(node.outputs[0] for node in tape.nodes)):
        value.name = f"sparse_linear_{next(_numbers)}"  # a nested graph may not repeat a name
    return ir.Graph(inputs, [result], nodes=tape.nodes, name=body.__name__)


def name_the_checks(model: ir.Model) -> None:
    """ONNX Runtime's error quotes the name of the node, which the exporter overwrites."""
    for number, node in enumerate(model.graph):
        if _NAME in node.metadata_props:
            node.name = f"{node.metadata_props[_NAME]} ({number})"


_NAME = "sparse_linear.check"
_numbers = itertools.count()

TRANSLATIONS: dict[Any, Any] = {
    torch.ops.sparse_linear.checked_offsets.default: _checked_offsets,
    torch.ops.sparse_linear.sum_rows.default: _sum_rows,
}
