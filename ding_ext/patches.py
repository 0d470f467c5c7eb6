"""Temporary attributes on single objects. Outside the block the policy is the stock one, and no class is changed."""

from typing import Any

_ABSENT = object()


class Patches:
    def __init__(self) -> None:
        self._wanted: list[tuple[dict[str, Any], str, Any]] = []
        self._found: list[Any] = []

    def add(self, owner: object, name: str, value: object) -> None:
        self._wanted.append((vars(owner), name, value))

    def latest(self, owner: object, name: str) -> Any:
        """Return the attribute as it will be inside the block, for a patch that builds on another."""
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


def do_nothing(*_: object, **__: object) -> None:
    return None
