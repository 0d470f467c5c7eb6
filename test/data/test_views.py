"""Each view against a slow, obvious loop over episodes."""

import numpy as np
import pytest
import samples
import torch
from hypothesis import given
from hypothesis import strategies as st

from ding_ext import OfflineDataset, OfflineError
from ding_ext.data.dataset.offline import whole


@st.composite
def logs(draw):
    """A dataset, perhaps split or joined, and its episodes. In each, `size` rows make transitions."""
    stored, datasets, episodes = draw(st.booleans()), [], []
    for seed in range(draw(st.integers(1, 2))):
        columns = samples.steps([3, *draw(st.lists(st.integers(1, 6), min_size=1, max_size=4))], seed=seed)
        dataset = OfflineDataset.from_arrays(**{**columns, "next_obs": columns["next_obs"] if stored else None})
        own = samples.episodes_of(columns)
        for episode in own:
            episode["size"] = len(episode["reward"]) - (not stored and not episode["terminated"][-1])
            if not stored:
                episode["next_obs"] = np.concatenate([episode["obs"][1:], episode["obs"][-1:]])
        if draw(st.booleans()):
            dataset = dataset.split(0.5, seed=seed)[1]
            own = [episode for episode in own if episode["row"][0] in dataset[:]["row"]]
        datasets.append(dataset)
        episodes += own
    return OfflineDataset.join(datasets) if len(datasets) > 1 else datasets[0], episodes


def stack(episode, newest, t, frames):
    return (
        np.stack([*(episode["obs"][max(t - back, 0)] for back in range(frames - 1, 0, -1)), newest])
        if frames > 1
        else newest
    )


def assert_rows(dataset, expected):
    assert len(dataset) == len(expected)
    order = np.random.default_rng(0).permutation(len(expected))
    batch = dataset[order]
    for name in expected[0]:
        np.testing.assert_allclose(
            batch[name], np.stack([expected[row][name] for row in order]), atol=1e-5, err_msg=name
        )


@given(logs(), st.integers(1, 7), st.floats(0, 1), st.integers(1, 4))
def test_n_step_returns_over_stacked_frames(log, n, gamma, frames):
    dataset, episodes = log
    expected = []
    for episode in episodes:
        for t in range(episode["size"]):
            last = min(t + n, episode["size"]) - 1
            expected.append(
                dict(
                    obs=stack(episode, episode["obs"][t], t, frames),
                    action=episode["action"][t],
                    reward=sum(gamma ** (k - t) * episode["reward"][k] for k in range(t, last + 1)),
                    next_obs=stack(episode, episode["next_obs"][last], last + 1, frames),
                    done=episode["terminated"][last],
                    value_gamma=gamma ** (last + 1 - t),
                    row=episode["row"][t],
                )
            )
    assert_rows(dataset.stack_frames(frames).n_step(n, gamma), expected)


@given(logs(), st.integers(1, 7), st.integers(1, 3), st.floats(-2, 2))
def test_windows_of_scaled_rewards(log, length, frames, scale):
    dataset, episodes = log
    expected = []
    for episode in episodes:
        rewards = episode["reward"] * scale + 0.5
        for start in range(episode["size"]):
            steps = [
                dict(
                    obs=stack(episode, episode["obs"][t], t, frames),
                    action=episode["action"][t],
                    reward=rewards[t],
                    return_to_go=rewards[t:].sum(),
                    timestep=t,
                    mask=1,
                )
                for t in range(start, min(start + length, episode["size"]))
            ]
            steps += [{name: np.zeros_like(value) for name, value in steps[0].items()}] * (length - len(steps))
            expected.append({name: np.stack([step[name] for step in steps]) for name in steps[0]})
    assert_rows(dataset.scale_rewards(scale, 0.5).windows(length).stack_frames(frames), expected)


@given(logs(), st.integers(1, 10))
def test_the_best_episodes(log, tenths):
    dataset, episodes = log
    episodes = [episode for episode in episodes if episode["size"]]
    ranked = sorted(range(len(episodes)), key=lambda index: -episodes[index]["reward"].sum())
    best = [episodes[index] for index in sorted(ranked[: -(-tenths * len(episodes) // 10)])]
    assert_rows(
        dataset.best_episodes(tenths / 10), [{"obs": obs} for each in best for obs in each["obs"][: each["size"]]]
    )


@given(logs())
def test_columns_that_are_moved_to_a_device_give_the_same_batches(log):
    on_host = log[0].log
    moved = on_host.to(torch.device("cpu"))
    for view in (lambda d: d, lambda d: d.stack_frames(2).n_step(3, 0.9), lambda d: d.windows(3)):
        torch.testing.assert_close(view(whole(moved))[:], view(whole(on_host))[:], rtol=0, atol=0)


def three_ones(terminated):
    flags = dict(terminated=[0, 0, terminated], truncated=[0, 0, not terminated])
    steps = OfflineDataset.from_arrays(obs=[0.0, 1, 2], next_obs=[1.0, 2, 3], action=[0] * 3, reward=[1] * 3, **flags)
    return {name: values.tolist() for name, values in steps.n_step(2, gamma=0.5)[:].items()}


def test_two_step_returns_up_to_a_terminal():
    batch = three_ones(terminated=True)
    assert (batch["reward"], batch["done"]) == ([1.5, 1.5, 1], [False, True, True])


def test_two_step_returns_up_to_a_time_limit():
    batch = three_ones(terminated=False)
    assert (batch["reward"], batch["done"], batch["value_gamma"]) == ([1.5, 1.5, 1], [False] * 3, [0.25, 0.25, 0.5])


def test_views_share_the_observations_that_they_were_given():
    columns = samples.steps()
    dataset = OfflineDataset.from_arrays(**columns)
    view = OfflineDataset.join([dataset, dataset]).scale_rewards(2).best_episodes(1).stack_frames(2).n_step(2, 0.9)
    columns["obs"][0] = 42
    assert view[[0]]["obs"].unique().tolist() == [42]


def test_what_does_not_go_together_is_refused():
    with pytest.raises(OfflineError, match=r"obs is float32\[3\] in dataset 0 and float32\[4\] in dataset 1"):
        OfflineDataset.join([samples.dataset(), samples.dataset(obs_size=4)])
    with pytest.raises(OfflineError, match="different n-step"):
        OfflineDataset.join([samples.dataset(), samples.dataset().windows(2)])
    with pytest.raises(OfflineError, match="not both"):
        samples.dataset().windows(2).n_step(2, 0.9)
