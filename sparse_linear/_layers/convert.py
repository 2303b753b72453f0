"""Puts this package's layers in the place of a model's stock ones, in the middle of training."""

from typing import Any, NoReturn, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.optim import Optimizer

from sparse_linear._layers.embedding import is_table, our_class_for
from sparse_linear._layers.hooks import has_hooks
from sparse_linear._layers.linear import SparseLinear
from sparse_linear._layers.transposed import check_muon

Model = TypeVar("Model", bound=nn.Module)

_SWAPPED_KEYS = {"row_var": "col_var", "col_var": "row_var"}  # Adafactor's


def convert(
    model: Model, *names: str, optimizer: Optimizer | None = None, sparse_grad: bool = False
) -> Model:
    """Makes a model's embedding tables, or else the named submodules, this package's own.

    It returns `model`. A table stays the same object with the same parameter, so its ties, hooks
    and optimizers go on working. An `nn.Linear` is replaced by an equal SparseLinear, whose
    device, type, `requires_grad`, mode and gradient are kept. If it raises, nothing has changed.

    Args:
        model: the module that holds the layers. It is changed in place.
        names: of tables and `nn.Linear` layers, as `model.named_modules()` gives them.
        optimizer: one that already trains the model. It is pointed at new linear weights, and its
            state is transposed. Any other that holds an old weight raises when it is next used.
        sparse_grad: as for SparseLinear. The optimizer must then take sparse gradients.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(1000, 8), torch.nn.ReLU())
        >>> sl.convert(model, "0")[0]
        SparseLinear(in_features=1000, out_features=8, bias=True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but is {type(model).__name__}")
    modules = dict(model.named_modules(remove_duplicate=False))
    chosen = [module for name, module in modules.items() if not names or name in names]
    # Removing a parametrization needs the class that it made. Its gradient is dense anyway.
    tables = [module for module in chosen if is_table(module) and not is_parametrized(module)]
    if not (names or tables):
        raise ValueError(f"there is no table, so name the layers to convert. {_choices(model)}")
    classes = {table: our_class_for(cast(type, type(table))) for table in tables}
    names = tuple(n for n in names if not (isinstance(n, str) and modules.get(n) in classes))
    if optimizer is not None:
        check_optimizer(optimizer)
    linears = {name: _find(model, modules, name) for name in names}
    check_muon(optimizer, {id(linear.weight) for linear in linears.values()}, features_dim=1)
    layers = {name: _equal_layer(linear, sparse_grad) for name, linear in linears.items()}
    states = {name: _transposed_state(optimizer, name, old.weight) for name, old in linears.items()}

    for table, kind in classes.items():
        table.__class__ = kind
    for name, layer in layers.items():
        model.set_submodule(name, layer)
        if optimizer is not None:
            _repoint(optimizer, linears[name].weight, layer.weight, states[name])
        _retire_weight(linears[name], name)
    return model


def _choices(model: nn.Module) -> str:
    names = [name for name, module in model.named_modules() if name and type(module) is nn.Linear]
    return f"The model's nn.Linear layers are {names}."


def _find(model: nn.Module, modules: dict[str, nn.Module], name: str) -> nn.Linear:
    if not isinstance(name, str):
        raise TypeError(f"each name must be a str, but one is {type(name).__name__}")
    if not name:
        raise ValueError("a model cannot replace itself. Use SparseLinear.from_linear(model).")
    if name not in modules:
        raise ValueError(f"the model has no submodule {name!r}. {_choices(model)}")
    linear = modules[name]
    if type(linear) is not nn.Linear:  # a subclass or a parametrization computes something else
        raise TypeError(f"{name!r} is a {type(linear).__name__}, not a plain nn.Linear or a table")
    if has_hooks(linear) or "forward" in vars(linear):
        raise ValueError(f"{name!r} has hooks, which would be lost. Add them after converting.")
    path = name.split(".")
    for depth in range(len(path)):
        owner = modules[".".join(path[:depth])]
        if isinstance(owner, nn.parallel.DistributedDataParallel | nn.TransformerEncoderLayer):
            raise ValueError(
                f"{name!r} is within a {type(owner).__name__}, which uses its weight directly"
            )
    _refuse_ties(model, name, linear.weight)
    return linear


def _refuse_ties(model: nn.Module, name: str, weight: Tensor) -> None:
    parameters = model.named_parameters(remove_duplicate=False)
    for other, tensor in [*parameters, *model.named_buffers(remove_duplicate=False)]:
        if other != f"{name}.weight" and (tensor is weight or _overlap(tensor, weight)):
            raise ValueError(
                f"the weight of {name!r} is tied to {other!r}, and a transposed copy would untie "
                "them. Give it a weight of its own first."
            )


def _overlap(first: Tensor, second: Tensor) -> bool:
    ours, theirs = _addresses(first), _addresses(second)
    return first.device == second.device and max(ours[0], theirs[0]) < min(ours[1], theirs[1])


def _addresses(tensor: Tensor) -> tuple[int, int]:
    has_memory = not (nn.parameter.is_lazy(tensor) or tensor.is_meta) and tensor.numel() > 0
    if not has_memory or tensor.layout != torch.strided:
        return 0, 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


def _equal_layer(linear: nn.Linear, sparse_grad: bool) -> SparseLinear:
    layer = SparseLinear._from_plain_linear(linear, sparse_grad)
    layer.bias = linear.bias  # the same one, so that its ties and its state stay
    if linear.weight.grad is not None:
        layer.weight.grad = _transposed(linear.weight.grad)
    return layer


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.detach().T.clone(memory_format=torch.contiguous_format)


def check_optimizer(optimizer: Optimizer) -> None:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be an Optimizer, but is {type(optimizer).__name__}")
    inner = [held for held in vars(optimizer).values() if isinstance(held, Optimizer)]
    if isinstance(optimizer, torch.optim.LBFGS) or any(
        held.param_groups is not optimizer.param_groups for held in inner
    ):
        raise TypeError(
            f"{type(optimizer).__name__} would not go on as before with a weight of another shape. "
            "Change the model first, and then make the optimizer."
        )


def _transposed_state(optimizer: Optimizer | None, name: str, weight: Tensor) -> dict[str, Any]:
    state = {}
    for key, value in ({} if optimizer is None else optimizer.state.get(weight, {})).items():
        parts = value if isinstance(value, list | tuple) else [value]
        if all(getattr(part, "ndim", 0) == 0 for part in parts):  # counters and options
            state[key] = value
        elif isinstance(value, Tensor) and (value.shape == weight.shape or key in _SWAPPED_KEYS):
            state[_SWAPPED_KEYS.get(key, key)] = _transposed(value)
        else:
            raise ValueError(
                f"the optimizer's {key!r} for {name!r} has no number for each element of the "
                "weight, so it cannot be transposed. Convert first, and then make the optimizer."
            )
    return state


def _repoint(optimizer: Optimizer, old: Tensor, new: Tensor, state: dict[str, Any]) -> None:
    for group in optimizer.param_groups:
        group["params"][:] = [new if held is old else held for held in group["params"]]
    if optimizer.state.pop(old, None) is not None:
        optimizer.state[new] = state
    if hasattr(optimizer, "_hold_parameters"):
        optimizer._hold_parameters()


def _retire_weight(linear: nn.Linear, name: str) -> None:
    old = linear.weight
    with torch.inference_mode(old.is_inference()):
        linear.weight = nn.Parameter(old.detach(), old.requires_grad)  # the old module still works
    linear.weight.grad = old.grad
    retire(
        old,
        f"sl.convert has replaced the weight of {name!r}, so training the old one would do "
        "nothing. Pass the optimizer to sl.convert as optimizer=, or make it afterwards. Any "
        "list of parameters or forward pass must also be made afterwards.",
    )


def retire(old: Tensor, message: str) -> None:
    """Makes a replaced parameter raise in whatever still trains it, since we cannot find those."""

    def refuse(*arguments: object) -> NoReturn:
        raise ValueError(message)

    old.grad = None
    if old.requires_grad and not old.is_inference():
        old.register_hook(refuse)
    # Every optimizer asks for `grad`. A pickle would hold an ordinary parameter again.
    refusals = {"grad": property(refuse, refuse), "__reduce_ex__": refuse}
    old.__class__ = type("ReplacedParameter", (type(old),), refusals)
