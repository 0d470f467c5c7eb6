"""Random logs of a given size. It needs only numpy, so that the peers build the very same ones."""

import numpy as np

OBS, ACTIONS, EPISODE, BATCH = 17, 6, 1000, 256


def columns(rows: int, images: bool = False) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    if images:
        obs = random.integers(0, 256, (rows + 1, 1, 84, 84), np.uint8)
    else:
        obs = random.standard_normal((rows + 1, OBS), np.float32)
    return dict(
        obs=obs[:-1],
        action=random.random((rows, ACTIONS), np.float32) * 2 - 1,
        reward=random.random(rows, np.float32),
        next_obs=obs[1:].copy(),
        terminated=np.zeros(rows, bool),
        truncated=np.arange(rows) % EPISODE == EPISODE - 1,
    )
