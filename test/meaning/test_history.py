"""A policy with `offline.history` sees the same earlier steps on every path."""

import numpy as np
import pipelines
import pytest
import samples
import torch

from ding_ext.data.dataset.scaling import fit_processor
from ding_ext.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")


def by_hand(values, first, end, steps):
    """The rows from `first` up to `end`, the last `steps` of them, after zeros."""
    kept = list(values[first:end])[-steps:]
    return np.array([np.zeros_like(values[0])] * (steps - len(kept)) + kept)


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("discrete", [False, True])
def test_a_history_is_the_earlier_steps_of_the_same_episode(discrete, n_step):
    lengths = 7, 1, 2, 9
    columns = samples.steps(lengths, discrete)
    batch = samples.dataset(lengths=lengths, discrete=discrete).n_step(n_step, 0.9).with_view(history=4)[:]
    ends = np.cumsum(lengths).repeat(lengths)
    for row, (first, end) in enumerate(zip(ends - np.repeat(lengths, lengths), ends, strict=True)):
        for name, until in (("history", row), ("next_history", min(row + n_step, end))):
            assert batch[name]["length"][row] == min(until - first, 4)
            for key in ("obs", "action"):
                np.testing.assert_array_equal(batch[name][key][row], by_hand(columns[key], first, until, 4))


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("discrete", [False, True])
def test_pushing_a_step_gives_the_next_rows_inputs_and_a_start_is_all_zeros(discrete, steps):
    data = samples.dataset(lengths=(5, 6), discrete=discrete).with_view(history=steps)
    processor = fit_processor(data, Settings(history=steps, normalize_obs=True, scale_actions=True))
    batch = processor.batch(data[:])
    assert batch["obs"].shape == (11, 3 + steps * (3 + 2 + 1)) and "history" not in batch
    assert not batch["obs"][[0, 5], 3:].any()
    assert batch["obs"][:, 8].tolist() == [0, 1, 1, 1, 1, 0, 1, 1, 1, 1, 1]
    torch.testing.assert_close(batch["obs"][1:5, 3:6], batch["obs"][:4, :3])
    pushed = processor.pushed(batch["obs"], batch["action"], processor(data[:]["next_obs"]))
    torch.testing.assert_close(pushed, batch["next_obs"])


@pytest.mark.parametrize("name", ["iql", "discrete_cql"])
def test_it_trains_and_is_evaluated(name):
    settings = {"offline.history": 2, "offline.eval_every": 2, "offline.estimators": ["fqe"], "offline.fqe_steps": 2}
    data = samples.dataset(lengths=(6,) * 80, discrete="discrete" in name)
    policy, _ = pipelines.train(name, 2, settings, save=True, data=data)
    assert policy.cfg.model.obs_shape == 3 + 2 * (3 + 2 + 1)
    assert np.isfinite(pipelines.metrics("run", "eval")[-1]["eval/td_error"])
