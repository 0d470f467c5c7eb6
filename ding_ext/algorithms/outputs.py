"""What an update returns, and that in the form that DI-engine's policies give."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

#: An update's losses and other metrics, by name.
Outputs = dict[str, Any]


def detached(output: Any) -> Any:
    """Return single numbers as floats, and other tensors without their graph."""
    if isinstance(output, Mapping):
        return {key: detached(value) for key, value in output.items()}
    if isinstance(output, list) and output and not isinstance(output[0], float):
        return [detached(value) for value in output]
    if isinstance(output, torch.Tensor):
        return output.item() if output.numel() == 1 else output.detach()
    return output


def finished(outputs: Outputs) -> Outputs:
    """Return a declared update's outputs as DI-engine's policies give theirs, with the rows' priorities as a list."""
    priority = outputs.get("priority")
    return detached({**outputs, "priority": priority.tolist()} if isinstance(priority, Tensor) else outputs)
