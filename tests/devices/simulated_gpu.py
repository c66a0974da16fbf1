"""A simulated GPU with CUDA's rules for placement and for graphs. Its tensors report the device "meta"."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from nichelens.data.runtime import parallel
from nichelens.models.nn import graphs
from nichelens.models.remap import concurrency
from nichelens.models.resolvi import model, training

DEVICE, aten = torch.device("meta"), torch.ops.aten
TRANSFERS = aten._to_copy, aten.copy_
HOST_INDEX_OPERATORS = aten.index, aten.index_put_
FLOAT_ONLY_OPERATORS = aten.mm, aten.bmm, aten.addmm, aten.mv, aten.dot  # a CPU also has integer kernels for these
BLOCKING_OPERATORS = aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.repeat_interleave, aten._linalg_eigh


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, payload):
        options = {"strides": payload.stride(), "storage_offset": payload.storage_offset(), "dtype": payload.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, payload.shape, device=DEVICE, **options)
        tensor.payload = payload
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        raise AssertionError(f"{operator} was called outside of the simulation")


class SimulatedGraph:
    """Records operators with their tensors. As in CUDA, a capture changes no tensor, and a replay runs no Python."""

    capturing = None
    n_replays = 0

    def capture_begin(self, **options):
        self.calls, self.snapshots, self.rng_state = [], [], torch.get_rng_state()
        SimulatedGraph.capturing = self

    def capture_end(self):
        SimulatedGraph.capturing = None
        torch.set_rng_state(self.rng_state)
        for tensor, values in reversed(self.snapshots):
            tensor.copy_(values)

    def replay(self):
        SimulatedGraph.n_replays += 1
        for operator, args, kwargs, outputs in self.calls:
            for target, source in zip(tree_leaves(outputs), tree_leaves(operator(*args, **kwargs)), strict=True):
                if target is not None and target.data_ptr() != source.data_ptr():
                    target.copy_(source)


class SimulationMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        reads_device = any(isinstance(tensor, DeviceTensor) for tensor in tensors)
        writes_device = kwargs["device"] == DEVICE if kwargs.get("device") else reads_device
        if not reads_device and not writes_device:
            return operator(*args, **kwargs)
        operands = [args[0], *args[2:3]] if name in HOST_INDEX_OPERATORS else tensors
        if name not in TRANSFERS:
            assert all(isinstance(item, DeviceTensor) or not item.ndim for item in operands), (
                f"{operator} mixes devices"
            )
        if name in FLOAT_ONLY_OPERATORS:
            assert args[0].is_floating_point(), f"{operator} has no CUDA kernel for {args[0].dtype}"
        host_args, host_kwargs = tree_map_only(DeviceTensor, lambda tensor: tensor.payload, (args, kwargs))
        host_kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
        if graph := SimulatedGraph.capturing:
            is_transfer = not writes_device or any(tensor.ndim and not tensor.is_meta for tensor in tensors)
            assert not is_transfer, f"{operator} copies between devices in a capture"
            assert name not in BLOCKING_OPERATORS, f"{operator} waits for the device in a capture"
            if operator._schema.is_mutable:
                mutated = tree_leaves(host_kwargs.get("out", host_args[0]))
                graph.snapshots += [(tensor, tensor.clone()) for tensor in mutated]
        outputs = operator(*host_args, **host_kwargs)
        if graph:
            graph.calls.append((operator, host_args, host_kwargs, outputs))
        if not writes_device or (name is aten.copy_ and not isinstance(args[0], DeviceTensor)):
            return outputs
        return return_and_correct_aliasing(operator, args, kwargs, tree_map_only(torch.Tensor, DeviceTensor, outputs))


@contextmanager
def simulate_gpu(monkeypatch):
    create_tensor = torch.tensor  # for the device "meta" it would discard the values
    monkeypatch.setattr(
        torch, "tensor", lambda values, device=None, **options: create_tensor(values, **options).to(device)
    )
    # A dispatch mode applies to one thread.
    monkeypatch.setattr(parallel, "prefetch_map", lambda function, calls: (function(*call) for call in calls))
    for module in concurrency, model, training:
        executor_class = partial(ThreadPoolExecutor, initializer=lambda: SimulationMode().__enter__())
        monkeypatch.setattr(module, "ThreadPoolExecutor", executor_class)
    monkeypatch.setattr(graphs, "GRAPH_DEVICE_TYPE", DEVICE.type)
    monkeypatch.setattr(graphs, "_get_capture_stream", lambda: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", SimulatedGraph)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    with SimulationMode():
        yield
