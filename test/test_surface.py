"""What programs may rely on. Lines can be added to surface.txt, and none taken away."""

import inspect
from pathlib import Path

import ding_ext
from ding_ext.acting.agent import Agent
from ding_ext.cli.main import commands
from ding_ext.settings import Settings


def arguments(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if not each.name.startswith("_") and each.name != "self":
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield f"{name}({'*' if each.kind is each.KEYWORD_ONLY else place}: {each.name}{default})"


def surface():
    for name, value in {**{name: getattr(ding_ext, name) for name in ding_ext.__all__}, "load_policy()": Agent}.items():
        is_ours = inspect.isclass(value) and not name.endswith(("Policy", "Error"))
        if value is not Agent:
            yield from (
                arguments(name, value.__init__ if is_ours else value)
                if is_ours or not inspect.isclass(value)
                else [name]
            )
        for member, found in inspect.getmembers(value) if is_ours else ():
            if not member.startswith("_"):
                yield from arguments(f"{name}.{member}", found) if callable(found) else [f"{name}.{member}"]
    yield from (f"offline.{name}" for name in Settings.model_fields)
    yield from (
        f"ding-ext {name} {each.opts[0]}" for name, command in commands.commands.items() for each in command.params
    )


def test_the_surface_is_the_listed_one():
    """An argument that was required may have gained a default. It is then listed both ways."""
    found, listed = set(surface()), set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert found <= listed <= found | {f"{line.partition('=')[0]})" for line in found if "=" in line}
