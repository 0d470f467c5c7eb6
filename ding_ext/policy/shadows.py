"""Temporary attributes on single objects. Outside the block the policy is the stock one, and no class is changed."""

from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT = object()


class Shadows:
    def __init__(self) -> None:
        self._wanted: list[tuple[dict[str, Any], str, Any]] = []
        self._found: list[Any] = []

    def add(self, owner: Any, name: str, value: Any) -> None:
        self._wanted.append((vars(owner), name, value))

    def latest(self, owner: Any, name: str) -> Any:
        """The attribute as it will be inside the block, for a shadow that builds on another."""
        added = [value for attributes, key, value in self._wanted if attributes is vars(owner) and key == name]
        return added[-1] if added else getattr(owner, name)

    def __enter__(self) -> None:
        self._found = [attributes.get(name, _ABSENT) for attributes, name, _ in self._wanted]
        for attributes, name, value in self._wanted:
            attributes[name] = value

    def __exit__(self, *_: object) -> None:
        for (attributes, name, _value), found in zip(self._wanted, self._found, strict=True):
            if found is _ABSENT:
                attributes.pop(name, None)
            else:
                attributes[name] = found


def do_nothing(*_: Any, **__: Any) -> None:
    return None


def in_place_of_step(step: Callable[..., Any]) -> Callable[..., Any]:
    """With the mark that a scheduler leaves on its optimiser's step, and warns if it does not find."""
    marked = partial(step)
    vars(marked)["_wrapped_by_lr_sched"] = True
    return marked
