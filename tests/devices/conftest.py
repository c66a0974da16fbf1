import pytest
import torch

from nichelens.models.nn import device as device_module

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
EMULATED_GPU = torch.device("cpu", 0)  # runs the code for GPUs on CPU tensors


def select_accelerator(monkeypatch, device):
    """Make every value of the option `device` except "cpu" select `device`."""
    monkeypatch.setattr(device_module, "find_accelerator", lambda name: None if name == "cpu" else device)


@pytest.fixture(params=[EMULATED_GPU, pytest.param(torch.device("cuda"), marks=requires_cuda)], ids=str)
def accelerator(request, monkeypatch):
    select_accelerator(monkeypatch, request.param)
    return request.param
