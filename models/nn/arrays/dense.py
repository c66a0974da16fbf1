"""A dense array that holds a torch tensor and follows NumPy's rules for types, broadcasting and indexing."""

from collections.abc import Callable
from functools import partialmethod
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin

from nichelens.models.nn.arrays.functions import ARRAY_FUNCTIONS, CREATION_FUNCTIONS, UFUNCS, sum_segments
from nichelens.models.nn.arrays.tensors import NUMPY_DTYPES, convert_to_tensor, get_block_scale, get_torch_dtype

# These take a Python number as their second operand, which saves a kernel launch.
SCALAR_UFUNCS = frozenset(
    (np.add, np.subtract, np.multiply, np.divide, np.power, np.less, np.less_equal, np.greater, np.greater_equal)
)


class DeviceArray(NDArrayOperatorsMixin):
    """An array on the device of `tensor`.

    An operand in host memory is copied to the device, and a result without axes is returned as a NumPy scalar. A NumPy
    function that `functions.py` does not list runs on read-only copies in host memory, and returns NumPy arrays.
    """

    __slots__ = ("tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def size(self) -> int:
        return self.tensor.numel()

    @property
    def dtype(self) -> np.dtype:
        return NUMPY_DTYPES[self.tensor.dtype]

    @property
    def block_scale(self) -> int:
        return get_block_scale(self.tensor.device)

    @property
    def T(self) -> DeviceArray:
        return self.transpose(*reversed(range(self.ndim)))

    def __len__(self) -> int:
        return len(self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __iter__(self) -> Any:
        return map(_wrap, self.tensor)

    def __getitem__(self, key: Any) -> Any:
        return _wrap(self.tensor[self._convert_key(key)])

    def __setitem__(self, key: Any, values: Any) -> None:
        self.tensor[self._convert_key(key)] = self._convert_operand(values, self.dtype)

    def astype(self, dtype: Any, copy: bool = True) -> DeviceArray:
        return DeviceArray(self.tensor.to(get_torch_dtype(dtype, self.tensor.device), copy=copy))

    def copy(self) -> DeviceArray:
        return DeviceArray(self.tensor.clone(memory_format=torch.contiguous_format))

    def reshape(self, *shape: Any) -> DeviceArray:
        return DeviceArray(self.tensor.reshape(*shape))

    def ravel(self) -> DeviceArray:
        return self.reshape(-1)

    def transpose(self, *axes: int) -> DeviceArray:
        return DeviceArray(self.tensor.permute(axes))

    def _call_function(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(self, *args, **kwargs)

    any = partialmethod(_call_function, np.any)
    argmax = partialmethod(_call_function, np.argmax)
    argmin = partialmethod(_call_function, np.argmin)
    argsort = partialmethod(_call_function, np.argsort)
    clip = partialmethod(_call_function, np.clip)
    cumsum = partialmethod(_call_function, np.cumsum)
    max = partialmethod(_call_function, np.max)
    mean = partialmethod(_call_function, np.mean)
    min = partialmethod(_call_function, np.min)
    std = partialmethod(_call_function, np.std)
    sum = partialmethod(_call_function, np.sum)
    take = partialmethod(_call_function, np.take)

    # NumPy's protocols

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.tensor.to("cpu", copy=True).numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **kwargs: Any) -> Any:
        if ufunc is np.add and method == "reduceat":
            result = sum_segments(*self._convert_arrays(inputs), **kwargs)
        elif method != "__call__" or kwargs or ufunc not in UFUNCS:
            return _call_on_host(getattr(ufunc, method), inputs, kwargs | ({"out": out} if out else {}))
        else:
            operand_types = [type(value) if type(value) in (int, float) else _get_dtype(value) for value in inputs]
            dtypes = ufunc.resolve_dtypes((*operand_types, None))
            if ufunc in SCALAR_UFUNCS and np.isscalar(inputs[1]):
                operands = [self._convert_operand(inputs[0], dtypes[0]), dtypes[1].type(inputs[1]).item()]
            else:
                operands = list(map(self._convert_operand, inputs, dtypes[:-1], strict=True))
            result = UFUNCS[ufunc](*operands)
        if out is None:
            return _wrap(result)
        out[0][...] = DeviceArray(result)
        return out[0]

    def __array_function__(self, function: Callable[..., Any], types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function in CREATION_FUNCTIONS:
            return DeviceArray(CREATION_FUNCTIONS[function](self.tensor.device, *self._convert_arrays(args), **kwargs))
        if function not in ARRAY_FUNCTIONS:
            return _call_on_host(function, args, kwargs)
        options = {name: self._convert_arrays(value) for name, value in kwargs.items()}
        return _wrap(ARRAY_FUNCTIONS[function](*self._convert_arrays(args), **options))

    # Conversion of arguments

    def _convert_operand(self, value: Any, dtype: np.dtype) -> torch.Tensor:
        return convert_to_tensor(value.tensor if isinstance(value, DeviceArray) else value, self.tensor.device, dtype)

    def _convert_arrays(self, value: Any) -> Any:
        """Convert the arrays in nested tuples and lists to tensors, and NumPy scalars to Python numbers."""
        if isinstance(value, DeviceArray | np.ndarray):
            return self._convert_operand(value, value.dtype)
        if isinstance(value, tuple | list):
            return type(value)(map(self._convert_arrays, value))
        return value.item() if isinstance(value, np.generic) else value

    def _convert_key(self, key: Any) -> tuple[Any, ...]:
        return self._convert_arrays(key if isinstance(key, tuple) else (key,))


def _get_dtype(value: Any) -> np.dtype:
    return value.dtype if hasattr(value, "dtype") else np.asarray(value).dtype


def _wrap(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return DeviceArray(result) if result.ndim else NUMPY_DTYPES[result.dtype].type(result.item())
    return list(map(_wrap, result))


def _call_on_host(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    def copy_to_host(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return type(value)(map(copy_to_host, value))
        if isinstance(value, DeviceArray):
            value = np.asarray(value)
            value.flags.writeable = False  # a write to the copy would be lost
        return value

    return function(*copy_to_host(args), **{name: copy_to_host(value) for name, value in kwargs.items()})
