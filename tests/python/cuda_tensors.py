"""What the tests of CUDA tensors share. Importing it skips a module that has no GPU to run on."""

import pytest
import torch
from cuda_support import ON_STAND_IN, hold_back

if not torch.cuda.is_available():
    pytest.skip("PyTorch finds no GPU, real or stand-in", allow_module_level=True)

needs_kernels = pytest.mark.skipif(ON_STAND_IN, reason="the stand-in driver runs no kernels")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one GPU")

# Too many floats to travel within their message.
COUNT = 9000
# Without DLPack's table, as in older releases of PyTorch. This process has it, if its release does.
OLDER_TORCH = "import torch; torch.Tensor.__dlpack_c_exchange_api__ = None"


def paths(direction):
    return {path: count for path, count in direction.cuda_tensors.items() if count}


def filled(value, device="cuda"):
    return torch.full((COUNT,), float(value)).to(device)


def is_filled(tensor, value):
    return tensor.tolist() == [value] * COUNT


def late(value, device="cuda"):
    """A tensor that gets its value only after the current stream has been held back."""
    source, tensor = filled(value, device), filled(-1, device)
    with torch.cuda.device(tensor.device):
        hold_back()
    return tensor.copy_(source)


def side_stream(device=None):
    return torch.cuda.stream(torch.cuda.Stream(device))


@pytest.fixture(autouse=True)
def idle_gpus():
    yield
    for index in range(min(2, torch.cuda.device_count())):
        torch.cuda.synchronize(index)
