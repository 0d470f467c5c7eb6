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
from torch import Tensor

from ding_ext.atomic import atomically
from ding_ext.models.soap import Soap
from ding_ext.upload import send

#: Called after each step of some work, to move a progress bar.
Advance = Callable[[], None]
#: From the label of a stage of work and its number of steps, to what is called after each step.
Stages = Callable[[str, int], Advance]
BATCH = 256
_RATE, _VALIDATIONS = 2.5e-2, 10
#: SOAP's cost grows with the cube of a layer's width, so wider layers get Adam, at this share of the learning rate.
_WIDEST, _ADAM_SHARE = 2048, 0.12
_LEAST_DECAY, _MOST_DECAY, _NOISE_ROWS = 0.01, 0.1, 1000
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 3000
#: As shares of the steps: the warm-up, the window of the weights' average, and the patience of early stopping.
_WARM_UP, _AVERAGED, _PATIENCE = 0.02, 0.05, 0.4
#: The weights with the lowest held-out loss understate what actions do, so later ones may be this much worse.
_TOLERANCE = 0.05


@torch.enable_grad()
def fit_rows(
    model: Any,
    columns: Sequence[Tensor],
    steps: int,
    advance: Advance,
    weights: Tensor | None = None,
    folds: Tensor | None = None,
    noise: Callable[..., float] = lambda model, *columns: 0.0,
) -> None:
    """Minimise `model.loss(*columns)`, which gives a loss for each row. Rows are drawn by their `weights`.

    `noise(model, *columns)` is the share of the held-out rows' variance that the model leaves. Weight decay grows with
    it: a network that fits noise extrapolates wildly, and one that is held back blurs exact dynamics.

    With `folds`, the model is an ensemble whose member k never sees the rows of fold k, and a batch's columns are
    (members, B, ...). With none, a tenth of the rows is held out. The fit stops early, and ends on a moving average of
    the weights: the noise in a single step's weights would be a steady drift in a rollout.
    """
    device = next(model.parameters()).device
    columns = [send(each, device) for each in columns]
    count = len(columns[0])
    weights = torch.ones(count) if weights is None else weights
    if folds is None:
        is_held_out = torch.randperm(count) < _HELD_OUT_SHARE * count
    else:
        is_held_out = folds == torch.arange(int(folds.max()) + 1)[:, None]
    size = min(BATCH, count)
    # In a tiny log a fold may be empty, or hold all the weight. Its member then draws from every row.
    held_out = torch.multinomial(weights * is_held_out + 1e-20, min(count, _MOST_HELD_OUT), True)
    drawn = torch.multinomial(weights * ~is_held_out + 1e-20, steps * size, True)
    trained = [each for each in model.parameters() if each.requires_grad]
    soaps = {each: Soap(each) for each in trained if max(each.shape) <= _WIDEST}
    wide = [each for each in trained if each not in soaps]
    adam = torch.optim.Adam(wide) if wide else None

    def batch(rows: Tensor) -> list[Tensor]:
        flat = send(rows.flatten(), device)
        return [each.index_select(0, flat).unflatten(0, rows.shape) for each in columns]

    average, kept = copy.deepcopy(model).requires_grad_(False).eval(), model
    pairs = list(zip(average.parameters(), model.parameters(), strict=True))
    lowest, kept_at, weight_decay = math.inf, steps, _LEAST_DECAY
    for step in range(1, steps + 1):
        advance()
        if step > kept_at + _PATIENCE * steps + 1:
            continue
        for parameter in trained:
            parameter.grad = None
        model.loss(*batch(drawn[..., (step - 1) * size : step * size])).mean().backward()
        done = (step - 1) / steps
        rate = _RATE * min((done + 1 / steps) / _WARM_UP, 1 - done)
        for parameter, soap in soaps.items():
            soap.step(parameter.grad, rate, weight_decay)
        if adam is not None:
            adam.param_groups[0]["lr"] = _ADAM_SHARE * rate
            adam.step()
        for averaged, parameter in pairs:
            averaged.lerp_(parameter.detach(), max(1 / (_AVERAGED * steps + 1), 4 / (step + 3)))
        if step * _VALIDATIONS // steps == (step - 1) * _VALIDATIONS // steps:
            continue
        weight_decay = min(
            _LEAST_DECAY + 2 * _MOST_DECAY * noise(average, *batch(held_out[..., :_NOISE_ROWS])) ** 2, _MOST_DECAY
        )
        if (loss := float(average.loss(*batch(held_out)).mean())) < lowest + _TOLERANCE * abs(lowest):
            lowest = min(loss, lowest)
            kept, kept_at = copy.deepcopy(average), step
    model.load_state_dict(kept.state_dict())


def fit_once(fit: Callable[[], dict[str, Tensor]], path: Path | None, key: str) -> dict[str, Tensor]:
    """Return the tensors that are cached at `path` under `key`, or else those of `fit`, which are then cached there.

    Of several processes, one fits and the others wait. In a read-only folder, each fits for itself.
    """
    if path is None:
        return fit()
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(FileLock(path.with_suffix(".lock")))
        with contextlib.suppress(Exception), np.load(path) as cached:  # it may be missing, damaged or another log's
            if str(cached["key"]) == key:
                return {name: torch.from_numpy(cached[name]) for name in cached.files if name != "key"}
        fitted = fit()
        with contextlib.suppress(OSError), atomically(path) as draft:
            np.savez(draft, key=key, **{name: each.cpu().numpy() for name, each in fitted.items()})
        return fitted
