"""A riichi mahjong agent from raw game logs, on ding_ext's public surface. See docs/guides/mahjong.md."""

from importlib.util import find_spec

if find_spec("riichienv") is None:
    raise ImportError("The mahjong example needs riichienv: pip install 'ding-ext[mahjong]'")
