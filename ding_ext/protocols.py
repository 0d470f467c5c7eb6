"""What ding_ext needs of the objects that users hand it."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    import numpy as np

#: A DI-engine config, or any nested mapping with the same keys.
Config = Mapping[str, Any]


class LearnMode(Protocol):
    @property
    def forward(self) -> Callable[..., Any]: ...


class HasLearnMode(Protocol):
    @property
    def learn_mode(self) -> LearnMode: ...


#: A DI-engine policy, or its `learn_mode`.
PolicyLike = HasLearnMode | LearnMode
#: One policy, or one for each module id.
Policies = PolicyLike | Mapping[str, PolicyLike]


class Predictor(Protocol):
    """What `load_policy` returns, or anything else that turns a batch of raw observations into actions."""

    def predict(self, obs: Any, /) -> Any: ...


class MapStyleDataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> Any: ...


class Sampler(Protocol):
    """Chooses a fetcher's rows. It may also have `update(index, priority)`, `state_dict` and `load_state_dict`."""

    def sample(self, size: int, count: int, random: "np.random.Generator", /) -> Any:
        """Return `count` row numbers below `size`, or a tuple of those and their weights."""


class Context(Protocol):
    """The fields of DI-engine's OfflineRLContext that the middleware read or write."""

    total_step: int
    train_iter: int
    env_step: int
    env_episode: int
    train_epoch: int
    trained_env_step: int
    train_data: Any
    train_output: Any
    eval_value: float
    eval_output: dict[str, float]
    last_eval_iter: int
    last_eval_value: float

    def keep(self, *keys: str) -> None: ...
