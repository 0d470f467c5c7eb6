"""An encoder in front of any algorithm whose networks take a vector, and so know nothing of pictures."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ding_ext.algorithms.base import Algorithm
from ding_ext.algorithms.encoders import IMAGE_SETTINGS, Encoder
from ding_ext.algorithms.settings import ModelDefault, check_values
from ding_ext.data.dataset.views import Batch
from ding_ext.settings import lookup
from ding_ext.tree import map_tree

#: The values that each picture becomes.
FEATURES = 128
SETTINGS = {
    **IMAGE_SETTINGS,
    "model.encoder_learning_rate": ModelDefault(3e-4, "for pictures: the encoder's learning rate", at_least=0),
}
Step = Callable[[Optimizer, Tensor, float | None], None]


class Pictures:
    """The encoder learns from an update's first loss that depends on it. Usually that is the critic's."""

    def __init__(self, algorithm: Algorithm, settings: dict[str, Any]) -> None:
        """`settings` are the encoder's, by their names under `model`. What checkpoints hold goes on the algorithm."""
        check_values(SETTINGS, {"model": settings}, of_model=True)
        size = lookup(algorithm.cfg, "model.obs_shape", "model.state_dim")
        images = settings["images"]
        own = {name: settings.get(name.removeprefix("model."), each.default) for name, each in SETTINGS.items()}
        encoder = Encoder(size - FEATURES * len(images), images, own["model.encoder"], own["model.shift"])
        resized = [] if encoder.size == size else [nn.Linear(encoder.size, size)]
        self.encoder = nn.Sequential(encoder, *resized).to(algorithm.device)
        self._optimizer = torch.optim.Adam(self.encoder.parameters(), own["model.encoder_learning_rate"])
        vars(algorithm).update(picture_encoder=self.encoder, picture_optimizer=self._optimizer)
        #: Until the encoder has stepped: its output, and the copy of that which the algorithm was given.
        self._pending: tuple[Tensor, Tensor] | None = None

    def encoded(self, batch: Batch, in_windows: bool) -> Batch:
        """`next_obs` passes gradients only in windows, where it holds the same episode's later steps."""
        if in_windows and "next_obs" in batch:
            both = map_tree(lambda now, following: torch.cat([now, following], 1), batch["obs"], batch["next_obs"])
            obs, next_obs = self._features(both).chunk(2, 1)
            return {**batch, "obs": obs, "next_obs": next_obs}
        with torch.no_grad():
            following = {"next_obs": self.encoder(batch["next_obs"])} if "next_obs" in batch else {}
        return {**batch, "obs": self._features(batch["obs"]), **following}

    def learn_from(self, loss: Tensor, step: Step, max_norm: float | None) -> None:
        """It leaves the loss's own graph for the algorithm's optimiser."""
        if self._pending is not None and loss.requires_grad:
            (slope,) = torch.autograd.grad(loss, self._pending[1], retain_graph=True, allow_unused=True)
            self._descend(slope, step, max_norm)

    def finish(self, step: Step) -> None:
        """After an update. One that calls `backward` itself has left its gradient on the features."""
        if self._pending is not None:
            self._descend(self._pending[1].grad, step, None)
        self._pending = None

    def _features(self, obs: dict[str, Tensor]) -> Tensor:
        features = self.encoder(obs)
        if not features.requires_grad:
            return features
        self._pending = features, features.detach().requires_grad_()
        return self._pending[1]

    def _descend(self, slope: Tensor | None, step: Step, max_norm: float | None) -> None:
        if slope is not None and self._pending is not None:
            step(self._optimizer, (self._pending[0] * slope).sum(), max_norm)
            self._pending = None
