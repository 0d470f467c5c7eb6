"""How an Algorithm that trains on windows acts on them. Its author declares only `act`, whose shape tells the way."""

from typing import Literal

import torch
from torch import Tensor, nn

from ding_ext.algorithms.base import Algorithm
from ding_ext.patches import Patches
from ding_ext.settings import lookup

#: What `act` gives for (B, window, ...) observations: one action for each window, or one for each of its steps.
WindowOutput = Literal["last step", "every step"]
_PROBE_ROWS = 2


def window_output(algorithm: Algorithm, window: int) -> WindowOutput | None:
    """Try `act` on blank windows. Return None if it gives no actions for them, and so takes single observations."""
    shape = _action_shape(algorithm, window)
    if shape == (_PROBE_ROWS,):
        return "last step"
    # Reducing the wrong axis may give the same shape by chance, but it would not follow the number of steps.
    if shape == (_PROBE_ROWS, window) and _action_shape(algorithm, window + 1) != shape:
        return "every step"
    return None


def act_on_last_steps(algorithm: Algorithm, output: WindowOutput, window: int, obs: Tensor, length: Tensor) -> Tensor:
    """Return what `Adapter.act_on_windows` does, for (B, T, ...) observations of which `length` are real."""
    rows = torch.arange(obs.shape[0], device=obs.device)
    places = torch.arange(window, device=obs.device)
    if output == "last step":  # the newest comes last, and the oldest fills the gap, as in a stack of frames
        return _outputs(algorithm, obs[rows[:, None], (places + length[:, None] - window).clamp(min=0)])
    steps = obs[:, places.clamp(max=obs.shape[1] - 1)]
    padding = (places >= length[:, None]).view(-1, window, *[1] * (obs.ndim - 2))
    return _outputs(algorithm, steps.masked_fill(padding, 0))[rows, length - 1]  # padded as in training


def _outputs(algorithm: Algorithm, windows: Tensor) -> Tensor:
    """Continuous actions, or a score for each discrete one."""
    if (values := algorithm.action_values(windows)) is not None:
        return values
    actions = algorithm.act(windows)
    if actions.is_floating_point():
        return actions
    return nn.functional.one_hot(actions, algorithm.cfg.model.action_shape).float()


@torch.no_grad()
def _action_shape(algorithm: Algorithm, steps: int) -> tuple[int, ...] | None:
    """Return the shape of `act`'s answer, less an action's own axis; or None if it fails. It changes nothing."""
    in_eval_mode = Patches()
    for network in (algorithm.model, *vars(algorithm).values()):
        for layer in network.modules() if isinstance(network, nn.Module) else ():
            in_eval_mode.add(layer, "training", False)
    device = algorithm.device
    size = torch.tensor(lookup(algorithm.cfg, "model.obs_shape", default=[])).view(-1).tolist()
    try:
        with in_eval_mode, torch.random.fork_rng([device] if device.type == "cuda" else []):
            actions = algorithm.act(torch.zeros(_PROBE_ROWS, steps, *size, device=device))
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return None
    return tuple(actions.shape[:-1] if actions.is_floating_point() else actions.shape)
