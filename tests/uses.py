"""Ways to read or write a float64 tensor of shape (23, 5)."""

import copy
import io
import pickle
import re
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, func, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import sparse_linear as sl

SHAPE = (23, 5)


def ones():
    return torch.ones(SHAPE, dtype=torch.float64)


def saved_and_loaded(w):
    torch.save(w, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def assigned(w):
    target = ones()
    target[:] = w
    return target


def dual(w):
    with torch.autograd.forward_ad.dual_level():
        return torch.autograd.forward_ad.make_dual(ones(), w).sin().detach() * w


def copied_between_gpus(w):
    def copy_unseen(tensors, *_):
        return [[Tensor._make_subclass(Tensor, tensor).clone() for tensor in tensors]]

    with mock.patch("torch._C._broadcast_coalesced", copy_unseen, create=True):
        return nn.parallel.comm.broadcast_coalesced([w], [0])[0][0]


def seeded(initialize):
    return lambda w: torch.manual_seed(1) and initialize(w)


class Subclass(Tensor):
    pass


USES = {
    "clone": lambda w: w.clone(),
    "norm": lambda w: torch.linalg.vector_norm(w),
    "operator": lambda w: 1 - w,
    "keyword": lambda w: torch.add(ones(), other=w),
    "list": lambda w: torch.cat([ones(), w]),
    "foreach": lambda w: torch._foreach_norm([w])[0],
    "aten": lambda w: torch.ops.aten.mul.Tensor(ones(), w),
    "index": lambda w: w[3:].clone(),
    "iteration": lambda w: torch.stack(list(w)),
    "assigned": assigned,
    "copied": lambda w: ones().copy_(w),
    "transposed": lambda w: w.T.clone(),
    "data": lambda w: w.data.clone(),
    "tolist": lambda w: torch.tensor(w.tolist()),
    "numpy": lambda w: torch.tensor(w.detach().numpy()),
    "forced numpy": lambda w: torch.tensor(w.numpy(force=True)),
    "storage": lambda w: ones().set_(w.untyped_storage()).clone(),
    "repr": lambda w: torch.tensor([float(n) for n in re.findall(r"-?\d\.\d+", repr(w))]).round(
        decimals=0
    ),
    "embedding": lambda w: F.embedding_bag(torch.arange(23)[:, None], w, mode="max"),
    "sparse": lambda w: w.to_sparse_csr().to_dense(),
    "subclass": lambda w: w.as_subclass(Subclass).clone().as_subclass(Tensor),
    "beside a subclass": lambda w: (ones().as_subclass(Subclass) * w).as_subclass(Tensor),
    "deepcopy": copy.deepcopy,
    "copy": lambda w: copy.copy(w).clone(),
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "save": saved_and_loaded,
    "DataParallel": copied_between_gpus,
    "parameter": lambda w: nn.Parameter(w).clone(),
    "its own type": lambda w: type(w)(w.data).clone(),
    "vector": lambda w: nn.utils.parameters_to_vector([w]),
    "bias": lambda w: sl.addmm(w, sl.as_batch(torch.eye(23)), ones()),
    "func.grad": func.grad(lambda w: w.square().sum()),
    "func.vmap": func.vmap(torch.sin),
    "func.jvp": lambda w: func.jvp(torch.sin, (w,), (ones(),))[1],
    "func.jacrev": func.jacrev(lambda w: w.square().sum(0)),
    "functionalize": func.functionalize(torch.sin),
    "captured by vmap": lambda w: func.vmap(lambda x: x * w)(torch.ones(2)),
    "forward AD": dual,
    "make_fx": lambda w: make_fx(lambda w: w.sin())(w)(ones()) * w,
    "checkpoint": lambda w: checkpoint(torch.sin, w, use_reentrant=False),
    "compile": lambda w: torch.compile(lambda w: w.sin(), backend="aot_eager")(w),
    "clamp_": lambda w: w.clamp_(-0.02, 0.02),
    "data.clamp_": lambda w: w.data.clamp_(-0.02, 0.02).clone(),
    "data =": lambda w: setattr(w, "data", ones()) or w,
    "set_": lambda w: w.set_(ones()),
    "item =": lambda w: w.__setitem__(2, 1.0) or w,
    "out": lambda w: torch.mul(ones(), 2, out=w),
    "foreach in place": lambda w: torch._foreach_mul_([w], 0.5)[0],
    "init.normal_": seeded(nn.init.normal_),
    "init.orthogonal_": seeded(nn.init.orthogonal_),
    "init.xavier_uniform_": seeded(nn.init.xavier_uniform_),
}


class Unchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x


def given_as_data(w):
    other = ones()
    other.data = w
    return other


def sent_backward(w):
    leaf = ones().requires_grad_()
    with torch.enable_grad():
        (leaf * 1).backward(w)
    return leaf.grad


def scripted(w):
    return torch.jit.CompilationUnit("def copy(w):\n  return w.clone()\n").copy(w)


def with_subclasses_disabled(w):
    with torch._C.DisableTorchFunctionSubclass():
        return w.clone()


# These hand a tensor to C++ without calling `__torch_function__`.
UNSEEN = {
    "torch.tensor(w)": torch.tensor,
    "torch.as_tensor(w, dtype)": lambda w: torch.as_tensor(w, dtype=torch.float32),
    "torch.asarray(w, copy=True)": lambda w: torch.asarray(w, copy=True, requires_grad=False),
    "torch.Tensor(w)": torch.DoubleTensor,
    "Variable(w)": torch.autograd.Variable,
    "nested_tensor([w])": lambda w: torch.nested.nested_tensor([w])[0],
    "sparse_coo_tensor(indices, w)": lambda w: torch.sparse_coo_tensor([range(23)], w).to_dense(),
    "other.new_tensor(w)": lambda w: ones().new_tensor(w),
    "other.new(w)": lambda w: ones().new(w),
    "other.data = w": given_as_data,
    "other.set_(w)": lambda w: ones().set_(w),
    "Tensor.as_subclass(w, cls)": lambda w: Tensor.as_subclass(w, Tensor),
    "Tensor._make_subclass(cls, w)": lambda w: Tensor._make_subclass(Tensor, w),
    "to_dlpack(w)": lambda w: torch.from_dlpack(torch.utils.dlpack.to_dlpack(w)),
    "out.backward(w)": sent_backward,
    "autograd.grad(out, inputs, w)": torch.enable_grad()(
        lambda w: torch.autograd.grad((leaf := ones().requires_grad_()) * 1, leaf, w)[0]
    ),
    "torch.jit": scripted,
    "autograd.Function": Unchanged.apply,
    "DisableTorchFunctionSubclass": with_subclasses_disabled,
}
