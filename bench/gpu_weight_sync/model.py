"""The weights, and how they change. It runs on the tests' stand-in driver too, which has no kernels."""

import numpy
import torch

# The first version, one in which some elements have changed, and one in which all have.
KINDS = ("first", "step", "full")
STEP_SHARE = 0.02
# The exponent's upper bits stay, since `torch._foreach_copy_` on a GPU does not keep the bits of a NaN.
FIXED_BITS, VARYING_BITS = 0x3800, 0x87FF

Weights = dict[str, torch.Tensor]


class Versions:
    """The bits of the latest version, in host memory. Each forked process advances its own copy."""

    def __init__(self, size: int) -> None:
        random, count = numpy.random.default_rng(0), size // 2
        self.bits = random.integers(1 << 16, size=count, dtype=numpy.uint16) & VARYING_BITS | FIXED_BITS
        self._noise = random.integers(1 << 16, size=count, dtype=numpy.uint16) & VARYING_BITS | 1
        self._stepped = numpy.sort(random.choice(count, round(STEP_SHARE * count), replace=False))

    def advance(self, kind: str) -> None:
        if kind == "step":
            # To the next bfloat16, as an optimizer with a small learning rate does.
            self.bits[self._stepped] += 1
        elif kind == "full":
            self.bits ^= self._noise


class Model:
    """bfloat16 tensors of about the same size, each allocated by itself. They start as zeros.

    With `scale`, each holds its bits that many times, which needs kernels.
    """

    def __init__(self, versions: Versions, tensors: int, device: str, scale: int = 1) -> None:
        self._device = device
        self._scale = scale
        self._wanted = numpy.array_split(versions.bits, tensors)
        self.weights: Weights = {
            f"layers.{index}.weight": torch.zeros(len(bits), dtype=torch.bfloat16).to(device)
            for index, bits in enumerate(self._wanted)
        }
        if scale != 1:
            self.weights = {name: weight.repeat(scale) for name, weight in self.weights.items()}
        self._at_rest = torch.cuda.memory_allocated() if device == "cuda" else 0

    def load(self) -> None:
        for weight, bits in zip(self.weights.values(), self._wanted, strict=True):
            first, *others = weight.view(torch.int16).chunk(self._scale)
            first.copy_(torch.from_numpy(bits).view(torch.int16))
            for other in others:
                other.copy_(first)

    def check(self) -> None:
        for (name, weight), bits in zip(self.weights.items(), self._wanted, strict=True):
            first, *others = weight.view(torch.int16).chunk(self._scale)
            is_right = numpy.array_equal(first.cpu().view(torch.uint16).numpy(), bits)
            if not (is_right and all(map(first.equal, others))):
                raise RuntimeError(f"{name} is not the publisher's, bit for bit")

    def synchronize(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()

    def reset_peak(self) -> None:
        if self._device == "cuda":
            torch.cuda.reset_peak_memory_stats()

    def peak(self) -> int:
        """The most bytes that PyTorch has allocated on the GPU, beyond the weights, since `reset_peak`."""
        return torch.cuda.max_memory_allocated() - self._at_rest if self._device == "cuda" else 0
