"""The torch implementations of NumPy's functions. They take NumPy's parameters, with tensors in place of arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from nichelens.models.nn.arrays.tensors import NUMPY_DTYPES, convert_to_tensor, get_torch_dtype

_SAME_NAME_UFUNCS = (
    *("add", "subtract", "multiply", "divide", "remainder", "negative", "absolute", "square", "sqrt", "matmul"),
    *("exp", "expm1", "log", "log1p", "tanh", "maximum", "minimum", "bitwise_and", "bitwise_or"),
    *("less", "less_equal", "greater", "greater_equal", "not_equal"),
)
UFUNCS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(np, name): getattr(torch, name) for name in _SAME_NAME_UFUNCS},
    np.equal: torch.eq,
    np.invert: torch.bitwise_not,
    np.power: torch.pow,
    special.gammaln: torch.lgamma,
}


def sum_segments(values: Tensor, starts: Any, axis: int = 0) -> Tensor:
    """Implement `np.add.reduceat` for increasing `starts` from 0. An empty segment sums to 0."""
    values = values.movedim(axis, 0).contiguous()
    starts = convert_to_tensor(starts, values.device, np.int64)
    offsets = torch.cat([starts, starts.new_full((1,), len(values))])
    if values.device.type == "mps":  # it lacks the kernel below, which sums in a fixed order
        segment_indices = torch.repeat_interleave(offsets.diff())
        sums = values.new_zeros(len(starts), *values.shape[1:]).index_add_(0, segment_indices, values)
    else:
        sums = torch.segment_reduce(values, "sum", offsets=offsets, unsafe=True, initial=0)
    return sums.movedim(0, axis)


def _promote(*operands: Any) -> list[Tensor]:
    """Convert tensors and numbers to tensors of their common NumPy type."""
    device = next(operand.device for operand in operands if isinstance(operand, Tensor))
    dtype = np.result_type(*(NUMPY_DTYPES[value.dtype] if isinstance(value, Tensor) else value for value in operands))
    return [convert_to_tensor(operand, device, dtype) for operand in operands]


def _reduce(
    function: Callable[..., Tensor], values: Tensor, axis: Any = None, dtype: Any = None, keepdims: bool = False
) -> Tensor:
    values = values if dtype is None else values.to(get_torch_dtype(dtype, values.device))
    return function(values) if axis is None else function(values, dim=axis, keepdim=keepdims)


def _find_argmax(values: Tensor, **options: Any) -> Tensor:
    return torch.argmax(values.to(torch.uint8) if values.dtype == torch.bool else values, **options)


def _argsort(values: Tensor, axis: int = -1, kind: str | None = None) -> Tensor:
    return values.argsort(dim=axis, stable=True)


def _accumulate(values: Tensor, axis: int = 0) -> Tensor:
    """Return cumulative sums that stay constant at zeros, which a parallel scan in float32 does not ensure."""
    if values.dtype != torch.float32:
        return values.cumsum(axis)
    if values.device.type == "mps":
        return values.cpu().cumsum(axis).to(values.device)
    return values.cumsum(axis, dtype=torch.float64).float()


def _clip(values: Tensor, minimum: Any, maximum: Any) -> Tensor:
    values, minimum, maximum = _promote(values, minimum, maximum)
    return values.clamp(minimum, maximum)


def _contract(first: Tensor, second: Tensor, axes: int) -> Tensor:
    first, second = _promote(first, second)
    return torch.tensordot(first, second, axes)


def _count_bins(indices: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    weights = None if weights is None else convert_to_tensor(weights, weights.device, np.float64)
    return torch.bincount(indices, weights, minlength)


def _select(condition: Tensor, if_true: Any, if_false: Any) -> Tensor:
    if isinstance(if_true, Tensor) or isinstance(if_false, Tensor):
        if_true, if_false = _promote(if_true, if_false)
    return torch.where(condition, if_true, if_false)


def _stack_with(function: Callable[..., Tensor], arrays: Sequence[Tensor], axis: int | None = None) -> Tensor:
    return function(_promote(*arrays)) if axis is None else function(_promote(*arrays), axis)


ARRAY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.any: partial(_reduce, torch.any),
    np.argmax: partial(_reduce, _find_argmax),
    np.argmin: partial(_reduce, torch.argmin),
    np.max: partial(_reduce, torch.amax),
    np.mean: partial(_reduce, torch.mean),
    np.min: partial(_reduce, torch.amin),
    np.std: partial(_reduce, partial(torch.std, correction=0)),
    np.sum: partial(_reduce, torch.sum),
    np.linalg.norm: lambda values, **options: _reduce(torch.linalg.vector_norm, values, **options),
    np.column_stack: partial(_stack_with, torch.column_stack),
    np.concatenate: partial(_stack_with, torch.cat),
    np.dstack: partial(_stack_with, torch.dstack),
    np.hstack: partial(_stack_with, torch.hstack),
    np.stack: partial(_stack_with, torch.stack),
    np.vstack: partial(_stack_with, torch.vstack),
    np.argpartition: lambda values, kth, axis=-1: _argsort(values, axis),
    np.argsort: _argsort,
    np.array_split: torch.tensor_split,
    np.bincount: _count_bins,
    np.clip: _clip,
    np.cumsum: _accumulate,
    np.diff: torch.diff,
    np.einsum: lambda subscripts, *operands: torch.einsum(subscripts, *_promote(*operands)),
    np.flatnonzero: lambda values: values.ravel().nonzero()[:, 0],
    np.repeat: lambda values, repeats, axis=None: values.repeat_interleave(repeats, axis),
    np.swapaxes: torch.swapaxes,
    np.take: lambda values, indices, axis: values.index_select(axis, indices),
    np.take_along_axis: lambda values, indices, axis: values.take_along_dim(indices.long(), axis),
    np.tensordot: _contract,
    np.where: _select,
}


def _convert_array(device: torch.device, values: Any, dtype: Any = None) -> Tensor:
    default_dtype = NUMPY_DTYPES[values.dtype] if isinstance(values, Tensor) else np.asarray(values).dtype
    return convert_to_tensor(values, device, default_dtype if dtype is None else dtype)


def _create_full(device: torch.device, /, shape: Any, value: Any, dtype: Any = None, **defaults: Any) -> Tensor:
    torch_dtype = get_torch_dtype(type(value) if dtype is None else dtype, device)
    return torch.full(shape if isinstance(shape, tuple) else (shape,), value, dtype=torch_dtype, device=device)


# The functions that take `like`. The first argument is its device.
CREATION_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    np.arange: lambda device, *bounds: torch.arange(*bounds, device=device),
    np.array: lambda device, values, dtype=None: _convert_array(device, values, dtype).clone(),
    np.asarray: _convert_array,
    np.full: _create_full,
    np.zeros: lambda device, shape, dtype=float: _create_full(device, shape, 0, dtype),
}
