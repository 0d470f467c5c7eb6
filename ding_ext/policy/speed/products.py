"""The matrix product that suits this processor."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor

#: Narrower layers, such as a network's first and last, always use torch's default product in fp32.
WIDE = 64


class Product:
    """torch's default, which on x86 is Intel's MKL."""

    def __call__(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        """The product, in `out` or elsewhere."""
        return left.mm(right) if out is None else torch.mm(left, right, out=out)

    def add_to(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return total.addmm_(left, right)


class OneDnnProduct(Product):
    def __call__(self, left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
        if min(*left.shape, *right.shape) < WIDE:
            return super().__call__(left, right, out)
        return torch.ops.mkldnn._linear_pointwise(left, right.t(), None, "none", [], "")

    def add_to(self, total: Tensor, left: Tensor, right: Tensor) -> Tensor:
        return total.add_(self(left, right))


def best_product() -> Product:
    """Chosen by what the processor is, never by a timing: a resumed run must round as the first one did."""
    # MKL does not use the widest instructions of AMD's processors, and oneDNN does.
    processor = _processor()
    return OneDnnProduct() if "AuthenticAMD" in processor and "avx512f" in processor and _onednn_works() else Product()


def emulates_bf16() -> bool:
    processor = _processor()
    return bool(processor) and "bf16" not in processor


def _processor() -> str:
    try:
        return Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return ""


def _onednn_works() -> bool:
    """The operator is private to torch, and may go or change."""
    values = torch.arange(WIDE * WIDE).remainder(7).view(WIDE, WIDE).float()
    try:
        return OneDnnProduct()(values.t(), values).equal(values.t() @ values)
    except (AttributeError, RuntimeError, TypeError):
        return False
