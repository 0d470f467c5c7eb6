"""What the other packages ask of an algorithm, beyond what its author declares."""

from typing import Any

_RENAMED = {"act_with_noise": "_act_with", "processor": "_scaler", "batch_spec_for": "_spec"}


class _Public:
    def __init__(self, owner: Any) -> None:
        vars(self)["owner"] = owner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.owner, _RENAMED.get(name, f"_{name}"))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.owner, _RENAMED.get(name, f"_{name}"), value)


def adapter_of(algorithm: Any) -> Any:
    return _Public(algorithm)


def builder_of(algorithm_class: Any) -> Any:
    return _Public(algorithm_class)
