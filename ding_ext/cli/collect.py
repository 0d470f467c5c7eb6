"""`ding-ext collect`."""

import math
from functools import partial
from pathlib import Path

from ding_ext.acting.collect import Uniform, record, refuse_target, write
from ding_ext.acting.environments import check_env
from ding_ext.acting.play import steps_of
from ding_ext.cli.console import import_di_engine, printable
from ding_ext.errors import SettingError

_EPISODES = 100


def collect(
    env: str,
    target: Path,
    episodes: int | None,
    steps: int | None,
    run: Path | None,
    checkpoint: str,
    module: str | None,
    noise: float | None,
    explore: bool,
    seed: int,
) -> None:
    if episodes and steps:
        raise SettingError("Give --episodes or --steps, not both.")
    if run is None and (noise is not None or explore):
        raise SettingError("--noise and --explore are for a trained policy. Name its run: --policy RUN.")
    if noise is not None and not 0 <= noise < math.inf:
        raise SettingError(f"--noise must be 0 or more, not {noise}.")
    refuse_target(target)
    if run is None:
        play = partial(steps_of, Uniform(env, seed), env)
    else:
        import_di_engine()
        from ding.utils import set_pkg_seed

        from ding_ext.acting.actor import Actor, Exploration
        from ding_ext.run.trained import load_policy

        own = load_policy(run, checkpoint, module=module).actor
        check_env(env, own.processor, own.settings)
        set_pkg_seed(seed, use_cuda=False)
        exploration = Exploration(noise or None) if noise or explore else None
        play = partial(Actor(own.algorithm, own.processor, own.settings, exploration, seed=0).play, env)
    log = write(record(play, None if steps else episodes or _EPISODES, steps, seed), target)
    returns = log.episode_returns
    written = f"{len(log):,} transitions in {len(returns):,} episodes, with a mean return of {returns.mean():,.1f}"
    print(printable(f"Wrote {written}, to {target}."))
