"""From a state and pictures to one vector. Each picture has an encoder of its own."""

from collections.abc import Sequence
from typing import Any

import torch
from ding.utils import MODEL_REGISTRY, squeeze
from torch import Tensor, nn

from ding_ext.algorithms.settings import ModelDefault
from ding_ext.data.dataset.views import Batch
from ding_ext.errors import SettingError
from ding_ext.tree import Tree

_SHIFT, _POINTS = 4, 32
IMAGE_SETTINGS = {
    "model.encoder": ModelDefault(None, "for pictures: your own encoder, by its name in MODEL_REGISTRY", kind=str),
    "model.shift": ModelDefault(_SHIFT, "for pictures: the most pixels that training moves one by", at_least=0),
}
#: For each picture, its name in the observation and its (channels, height, width) as the policy sees it.
Images = Sequence[Sequence[Any]]


class Keypoints(nn.Module):
    """Three convolutions. It gives each channel's mean, and where each map is highest (Levine and others, 2016)."""

    def __init__(self, key: str, shape: Sequence[int]) -> None:
        super().__init__()
        layers = nn.Conv2d(shape[0], 32, 4, 4), nn.Conv2d(32, 64, 3, 2, 1), nn.Conv2d(64, 64, 3, 1, 1)
        self.body = nn.Sequential(
            *(part for layer in layers for part in (layer, nn.GroupNorm(8, layer.out_channels), nn.ReLU()))
        )
        self.maps = nn.Conv2d(64, _POINTS, 1)
        sides = [torch.linspace(-2, 2, (side // 4 + 1) // 2) for side in shape[1:]]
        self.places = nn.Buffer(torch.cartesian_prod(*sides))

    def forward(self, pictures: Tensor) -> Tensor:
        found = self.body(pictures)
        points = (4 * self.maps(found)).flatten(2).softmax(2) @ self.places
        return torch.cat([points.flatten(1), found.mean((2, 3))], 1)


class Encoder(nn.Module):
    def __init__(self, state_size: int, images: Images, encoder: str | None, shift: int) -> None:
        super().__init__()
        if encoder is not None and encoder not in MODEL_REGISTRY:
            raise SettingError(
                f"There is no encoder {encoder!r}. Import the module that registers it (--import MODULE)."
            )
        kind = Keypoints if encoder is None else MODEL_REGISTRY[encoder]
        self.parts = nn.ModuleList(kind(key, tuple(shape)) for key, shape in images)
        self.shift = shift
        with torch.no_grad():
            blank = {f"image_{index}": torch.zeros(1, *shape) for index, (_, shape) in enumerate(images)}
            self.size = state_size + self.eval()(blank).shape[1]
        self.train()

    def forward(self, obs: dict[str, Tensor]) -> Tensor:
        """From (B, ...) rows or (B, T, ...) windows. All of a window's pictures are shifted alike."""
        found = [obs["state"]] if "state" in obs else []
        for index, part in enumerate(self.parts):
            pictures = obs[f"image_{index}"]
            if self.training and self.shift:
                pictures = shifted(pictures.flatten(1, -3), self.shift).view_as(pictures)
            found.append(part(pictures.flatten(0, -4)).reshape(*pictures.shape[:-3], -1))
        return torch.cat(found, -1)


def shifted(pictures: Tensor, most: int) -> Tensor:
    """Shift each of (B, C, H, W) pictures at random, repeating its edge (Kostrikov and others, 2021)."""
    for axis in (2, 3):
        side, device = pictures.shape[axis], pictures.device
        places = torch.arange(side, device=device) + torch.randint(-most, most + 1, (len(pictures), 1), device=device)
        places = places.clamp(0, side - 1)[:, None].unsqueeze(5 - axis)
        pictures = pictures.gather(axis, places.expand_as(pictures))
    return pictures


class EncodingModel(nn.Module):
    """A model whose networks take `obs_size` features: the observation itself, or its state and encoded pictures."""

    def __init__(self, obs_shape: Any, images: Images | None, encoder: str | None, shift: int | None) -> None:
        super().__init__()
        if not images and (encoder is not None or shift is not None):
            raise SettingError("policy.model.encoder and shift are for pictures, and the observations have none.")
        self.obs_size = squeeze(obs_shape)
        if images:
            self.image_encoder = Encoder(self.obs_size, images, encoder, _SHIFT if shift is None else shift)
            self.obs_size = self.image_encoder.size


class MLPModel(EncodingModel):
    """An actor and critics whose layers have the same widths. A subclass makes them in `add_networks`."""

    def __init__(
        self,
        obs_shape: Any,
        action_shape: Any,
        hidden_sizes: Sequence[int] = (256, 256),
        images: Images | None = None,
        encoder: str | None = None,
        shift: int | None = None,
        label_counts: Sequence[int] = (),
    ) -> None:
        super().__init__(obs_shape, images, encoder, shift)
        #: The widths of a mixed action's one-hots.
        self.label_counts = tuple(label_counts)
        self.add_networks(self.obs_size, squeeze(action_shape), hidden_sizes)

    def add_networks(self, obs_size: int, action_size: int, hidden_sizes: Sequence[int]) -> None:
        raise NotImplementedError


def encoder_of(model: nn.Module) -> Encoder | None:
    return getattr(model, "image_encoder", None) if isinstance(model, EncodingModel) else None


def features(model: nn.Module, obs: Tree) -> Tensor:
    return obs if (encoder := encoder_of(model)) is None else encoder(obs)


def encoded(model: nn.Module, batch: Batch) -> Batch:
    """Return the batch with its observations encoded. Only `obs` passes gradients to the encoder."""
    if (encoder := encoder_of(model)) is None:
        return batch
    with torch.no_grad():
        following = {"next_obs": encoder(batch["next_obs"])} if "next_obs" in batch else {}
    return {**batch, "obs": encoder(batch["obs"]), **following}


def with_encoder(model: nn.Module, *parts: nn.Module) -> list[nn.Parameter]:
    return [parameter for part in (*parts, encoder_of(model)) if part is not None for parameter in part.parameters()]
