"""The one loop that fits the models of a log, and a cache that saves running it twice."""

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor, nn

from ding_ext.atomic import atomically
from ding_ext.models.soap import Soap
from ding_ext.upload import send

#: Called after each step of some work, to move a progress bar.
Advance = Callable[[], None]
#: From the label of a stage of work and its number of steps, to what is called after each step.
Stages = Callable[[str, int], Advance]
BATCH = 512
_RATE, _VALIDATIONS = 2.5e-2, 10
#: SOAP's cost grows with the cube of a layer's width, so wider layers get Adam, at this share of the learning rate.
_WIDEST, _ADAM_SHARE = 2048, 0.12
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 4000
#: As shares of the steps: the warm-up, the window of the weights' average, and the patience of early stopping.
_WARM_UP, _AVERAGED, _PATIENCE = 0.02, 0.05, 0.4
#: The weights with the lowest held-out loss understate what actions do, so later ones may be this much worse.
_TOLERANCE = 0.05


@torch.enable_grad()
def fit_rows(model: Any, columns: Sequence[Tensor], steps: int, advance: Advance, members: int = 1) -> list[Tensor]:
    """Minimise `model.loss(*columns)`, which gives a loss for each row. Return the rows that were held out.

    With several members, each is fitted to its own bootstrap resample, and a batch's columns are (members, B, ...).
    The fit stops early, and ends on a moving average of the weights: the noise in a single step's weights would be a
    steady drift in a rollout.
    """
    device = next(model.parameters()).device
    columns = [send(each, device) for each in columns]
    order = torch.randperm(len(columns[0]))
    count = min(max(int(_HELD_OUT_SHARE * len(order)), 1), _MOST_HELD_OUT)
    held_out, pool = order[:count], order[min(count, len(order) - 1) :]
    size = len(pool)
    if members > 1:
        pool = pool[torch.randint(size, (members, size))]
    trained = [each for each in model.parameters() if each.requires_grad]
    soaps = {each: Soap(each) for each in trained if max(each.shape) <= _WIDEST}
    adam = torch.optim.Adam([{"params": [each for each in trained if each not in soaps]}])

    def batch(rows: Tensor) -> list[Tensor]:
        rows = send(rows, device)
        return [each[rows] for each in columns]

    average, kept = copy.deepcopy(model).requires_grad_(False).eval(), model
    pairs = list(zip(average.parameters(), model.parameters(), strict=True))
    lowest, kept_at = math.inf, steps
    for step in range(1, steps + 1):
        advance()
        if step > kept_at + _PATIENCE * steps + 1:
            continue
        for parameter in trained:
            parameter.grad = None
        model.loss(*batch(pool[..., torch.randint(size, (min(BATCH, size),))])).mean().backward()
        done = (step - 1) / steps
        rate = _RATE * min((done + 1 / steps) / _WARM_UP, 1 - done)
        for parameter, soap in soaps.items():
            soap.step(parameter.grad, rate)
        adam.param_groups[0]["lr"] = _ADAM_SHARE * rate
        adam.step()
        for averaged, parameter in pairs:
            averaged.lerp_(parameter.detach(), max(1 / (_AVERAGED * steps + 1), 4 / (step + 3)))
        is_due = step * _VALIDATIONS // steps > (step - 1) * _VALIDATIONS // steps
        if is_due and (loss := float(average.loss(*batch(held_out)).mean())) < lowest + _TOLERANCE * abs(lowest):
            lowest = min(loss, lowest)
            kept, kept_at = copy.deepcopy(average), step
    model.load_state_dict(kept.state_dict())
    return batch(held_out)


def fit_once(model: nn.Module, path: Path | None, key: str, fit_model: Callable[[], None]) -> None:
    """Load the weights that are cached at `path` under `key`, or else fit them and cache them there.

    Of several processes, one fits and the others wait. In a read-only folder, each fits for itself.
    """
    if path is None:
        return fit_model()
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        with contextlib.suppress(Exception), np.load(path) as cached:  # it may be missing, damaged or another log's
            model.load_state_dict({name: torch.from_numpy(cached[f"{key}/{name}"]) for name in model.state_dict()})
            return None
        fit_model()
        with contextlib.suppress(OSError), atomically(path) as draft:
            np.savez(draft, **{f"{key}/{name}": each.cpu().numpy() for name, each in model.state_dict().items()})
