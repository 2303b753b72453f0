"""SparseLinear, and the ways to do its work with stock PyTorch."""

from importlib.util import find_spec
from typing import Any

import scipy.sparse as sp
import torch
from torch import Tensor, nn

import sparse_linear as sl

MOST_DENSE_ELEMENTS = 2**27


class Contender(nn.Module):
    """Computes `x @ weight + bias`, from its own form of the input."""

    needs_dense_input = False
    cpu_only = False

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight.clone()), nn.Parameter(bias.clone())

    def convert(self, x: sp.csr_array) -> Any:
        raise NotImplementedError

    def static_copy(self, converted: Any) -> Any:
        """The input of a CUDA graph, which `refill` overwrites with one of as many entries."""
        return converted.clone()

    def refill(self, static: Any, converted: Any) -> None:
        static.copy_(converted)

    def in_by_out(self, like_weight: Tensor) -> Tensor:
        return like_weight

    def trained_weight(self) -> Tensor:
        return self.in_by_out(self.weight)

    def parts(self, x: sp.csr_array) -> list[Tensor]:
        offsets, indices, values = map(torch.from_numpy, (x.indptr, x.indices, x.data))
        return [offsets.to(self.bias.device), indices.to(self.bias.device), values.to(self.bias)]


class Ours(Contender):
    def convert(self, x: sp.csr_array) -> sl.SparseBatch:
        return sl.as_batch(x).to(self.bias.device, self.bias.dtype)

    def static_copy(self, converted: sl.SparseBatch) -> sl.SparseBatch:
        return converted.with_capacity(converted.nnz)

    def forward(self, x: sl.SparseBatch) -> Tensor:
        return sl.addmm(self.bias, x, self.weight)


class AddmmCsr(Contender):
    """MKL on the CPU, cuSPARSE on a GPU."""

    def convert(self, x: sp.csr_array) -> Tensor:
        return torch.sparse_csr_tensor(*self.parts(x), x.shape, check_invariants=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight)


class SparseMm(AddmmCsr):
    """PyTorch's own CPU kernel, whose backward is faster than addmm's."""

    cpu_only = True

    def parts(self, x: sp.csr_array) -> list[Tensor]:
        offsets, indices, values = super().parts(x)
        if x.shape[0] * x.shape[1] < 2**31:
            return [offsets, indices, values]
        return [offsets.long(), indices.long(), values]  # with int32 its gradient is then wrong

    def forward(self, x: Tensor) -> Tensor:
        return torch.sparse.mm(x, self.weight, "sum").add_(self.bias)


class ScipyBackward(AddmmCsr):
    """A custom Function: MKL's product, and SciPy's for the weight gradient."""

    cpu_only = True

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, bias: Tensor, weight: Tensor, csr: Tensor, x: sp.csr_array) -> Tensor:
            ctx.transposed = x.T
            return torch.addmm(bias, csr, weight)

        @staticmethod
        def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
            of_weight = torch.from_numpy(ctx.transposed @ upstream.numpy())
            return upstream.sum(0), of_weight, None, None

    def convert(self, x: sp.csr_array) -> Any:
        return super().convert(x), x

    def forward(self, x: Any) -> Tensor:
        return self.Product.apply(self.bias, self.weight, *x)


class EmbeddingBag(Contender):
    """FBGEMM on the CPU."""

    sparse_grad = False

    def convert(self, x: sp.csr_array) -> list[Tensor]:
        return self.parts(x)

    def static_copy(self, converted: list[Tensor]) -> list[Tensor]:
        return [part.clone() for part in converted]

    def refill(self, static: list[Tensor], converted: list[Tensor]) -> None:
        for target, part in zip(static, converted, strict=True):
            target.copy_(part)

    def forward(self, x: list[Tensor]) -> Tensor:
        offsets, indices, values = x
        options = {"mode": "sum", "include_last_offset": True, "sparse": self.sparse_grad}
        bags = nn.functional.embedding_bag(
            indices, self.weight, offsets, per_sample_weights=values, **options
        )
        return bags.add_(self.bias)


def fbgemm_tables(
    shapes: list[tuple[int, ...]],
    device: torch.device,
    optimizer: str = "Adagrad",
    eps: float = 1e-3,
) -> nn.Module:
    try:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tables

        on_cpu = (tables.EmbeddingLocation.HOST, tables.ComputeDevice.CPU)
        on_gpu = (tables.EmbeddingLocation.DEVICE, tables.ComputeDevice.CUDA)
        kinds = tables.OptimType
        kind, rate = (kinds.ADAM, 1e-3) if optimizer == "Adam" else (kinds.EXACT_ADAGRAD, 1e-2)
        return tables.SplitTableBatchedEmbeddingBagsCodegen(
            [(*shape, *(on_cpu if device.type == "cpu" else on_gpu)) for shape in shapes],
            optimizer=kind,
            learning_rate=rate,
            eps=eps,
            device=device,
        )
    except Exception as error:  # a build for another PyTorch or device fails in many ways
        raise RuntimeError(f"this FBGEMM does not work here ({error!r})") from error


class FusedTable(EmbeddingBag):
    """FBGEMM's table, which applies Adagrad, or on a GPU lazy Adam, inside backward."""

    def __init__(self, weight: Tensor, bias: Tensor, optimizer: str, eps: float) -> None:
        super().__init__(weight[:0], bias)
        self.table = fbgemm_tables([tuple(weight.shape)], weight.device, optimizer, eps)
        self.table.split_embedding_weights()[0].copy_(weight)

    def convert(self, x: sp.csr_array) -> list[Tensor]:
        offsets, indices, values = self.parts(x)
        return [offsets.long(), indices.long(), values]  # or each call would convert them

    def trained_weight(self) -> Tensor:
        return self.table.split_embedding_weights()[0]

    @staticmethod
    def can_hold(width: int) -> bool:
        return width % 4 == 0 and find_spec("fbgemm_gpu") is not None

    def forward(self, x: list[Tensor]) -> Tensor:
        offsets, indices, values = x
        return self.table(indices, offsets, values) + self.bias


class DenseGemm(AddmmCsr):
    needs_dense_input = True

    def convert(self, x: sp.csr_array) -> Tensor:
        return super().convert(x).to_dense()


class Linear(DenseGemm):
    """What nn.Linear runs, on its layout of the weight."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__(weight.T.contiguous(), bias)

    def in_by_out(self, like_weight: Tensor) -> Tensor:
        return like_weight.T

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight, self.bias)


OURS = "SparseLinear"
CONTENDERS: dict[str, type[Contender]] = {
    OURS: Ours,
    "addmm CSR": AddmmCsr,
    "sparse.mm": SparseMm,
    "addmm + SciPy": ScipyBackward,
    "EmbeddingBag": EmbeddingBag,
    "dense GEMM": DenseGemm,
    "nn.Linear": Linear,
}


def can_run(kind: type[Contender], rows: int, features: int, device: torch.device) -> bool:
    if kind.cpu_only and device.type != "cpu":
        return False
    most = MOST_DENSE_ELEMENTS * (16 if device.type == "cuda" else 1)
    return not kind.needs_dense_input or rows * features <= most
