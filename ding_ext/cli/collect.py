"""`ding-ext collect`."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path

from ding_ext.acting.collect import record, refuse_target, uniform, write
from ding_ext.acting.environments import check_env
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
        act, frames, masked = uniform(env, seed), 1, False
    else:
        import_di_engine()
        from ding.utils import set_pkg_seed

        from ding_ext.run.trained import load_policy

        agent = load_policy(run, checkpoint, module=module)
        check_env(env, agent._processor)
        set_pkg_seed(seed, use_cuda=False)
        act = partial(agent._explore, noise=noise or None) if noise or explore else agent._act
        frames, masked = agent._processor.frames, agent._processor.has_mask_column
    log = write(record(act, env, None if steps else episodes or _EPISODES, steps, seed, frames, masked), target)
    returns = log.episode_returns
    written = f"{len(log):,} transitions in {len(returns):,} episodes, with a mean return of {returns.mean():,.1f}"
    print(printable(f"Wrote {written}, to {target}."))
