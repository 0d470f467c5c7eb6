"""A batch's `index`, a user's own sampler, and the prioritised one in a pipeline."""

from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
import torch
from ding.framework import OfflineRLContext
from pipelines import UNSCALED, assert_same_bits, crash_at, metrics, weights

from ding_ext import (
    OfflineCheckpointer,
    OfflineDataset,
    OfflineError,
    OfflineMemoryDataFetcher,
    OfflineTrainer,
    OnlineCollector,
    PrioritisedSampler,
    TrainingData,
)

CFG = {"policy": {"learn": {"batch_size": 8}}}


def batches(data, steps=3, offline=None, **options):
    seen = []
    cfg = {**CFG, "offline": offline or {}}
    pipelines.run(
        steps, lambda: [OfflineMemoryDataFetcher(cfg, data, **options), lambda ctx: seen.append(ctx.train_data)]
    )
    return seen


class Backwards:
    def __init__(self, weights=None):
        self.place, self.weights = 0, weights

    def sample(self, size, count, random):
        self.place += count
        index = size - 1 - np.arange(self.place - count, self.place) % size
        return index if self.weights is None else (index, self.weights(index))

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Fixed:
    def __init__(self, drawn):
        self.sample = lambda size, count, random: drawn


@pytest.mark.parametrize("kind", ["split", "windows", "keep_best", "map-style"])
def test_index_gives_the_batchs_rows(kind):
    data = samples.dataset().split(0.25)[0]
    data = data.windows(3) if kind == "windows" else data
    given = [data[row] for row in range(len(data))] if kind == "map-style" else data
    for batch in batches(given, 30, {"keep_best": 0.5} if kind == "keep_best" else {}):
        assert batch["index"].dtype == torch.int64
        assert_same_bits(data[batch["index"]]["row"], batch["row"])


def test_in_a_mix_each_index_is_of_its_own_source_and_a_logs_own_index_stays():
    first, second = samples.dataset().split(0.25)
    for batch in batches([first, second], offline={"mix": [0.75, 0.25]}):
        assert_same_bits(torch.cat([first[batch["index"][:6]]["row"], second[batch["index"][6:]]["row"]]), batch["row"])
    columns = samples.steps()
    batch = batches(OfflineDataset.from_arrays(**columns, index=-columns["row"]))[0]
    assert_same_bits(batch["index"], -batch["row"])


@pytest.mark.parametrize("kind", ["plain", "weighted", "windows", "map-style"])
def test_a_samplers_rows_come_with_its_weights_times_the_datas(kind):
    data = samples.dataset()
    own = np.arange(240.0) if kind == "weighted" else np.ones(240)
    data = {"weighted": data.with_weights(own), "windows": data.windows(3)}.get(kind, data)
    given = [data[row] for row in range(240)] if kind == "map-style" else data
    batch = batches(given, 2, sampler=Backwards(lambda index: index / 4))[1]
    index = np.arange(231, 223, -1)
    assert batch["index"].tolist() == index.tolist()
    assert_same_bits(batch["row"], data[index]["row"])
    expected = torch.tensor(index / 4 * own[index]).float()
    assert_same_bits(batch["weight"], expected[:, None].expand(8, 3) if kind == "windows" else expected)


def train(name, sampler, steps=9, out="run", then=None, settings=None):
    settings = {
        "exp_name": out,
        "offline.resume": Path(out).exists(),
        "offline.checkpoint_every": 2,
        **(settings or {}),
    }
    cfg, policy, training, _ = pipelines.set_up(name, settings)

    def middleware():
        yield OfflineMemoryDataFetcher(cfg, training, sampler=sampler)
        yield from (OfflineTrainer(cfg, policy), OfflineCheckpointer(cfg, policy), then or crash_at(None))

    pipelines.run(steps, middleware)
    return weights(policy)


@pytest.mark.parametrize("sampler", [Backwards, lambda: PrioritisedSampler(beta_steps=12)], ids=["own", "prioritised"])
def test_a_sampled_run_resumes_to_the_same_bits(sampler):
    with pytest.raises(ZeroDivisionError):
        train("td3_bc", sampler(), then=crash_at(5))
    assert_same_bits(train("td3_bc", sampler()), train("td3_bc", sampler(), out="whole"))


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize(
    "name", ["td3_bc", "iql", "rebrac", "cql", "discrete_cql", "discrete_iql", "edac", "bcq", "fql"]
)
def test_each_batch_is_weighted_by_the_priorities_of_the_updates_before_it(name, accelerate):
    priorities = np.ones(180)

    def follow(ctx):
        index, chance = ctx.train_data["index"].numpy(), (priorities + 1e-6) ** 0.7
        weight = (chance[index] / chance.sum()) ** -0.5
        np.testing.assert_allclose(ctx.train_data["weight"], weight / weight.max(), rtol=1e-5)
        if ctx.train_iter == 1:
            priorities[:] = max(ctx.train_output["priority"])
        priorities[index] = ctx.train_output["priority"]

    train(name, PrioritisedSampler(0.7, 0.5), 4, then=follow, settings={"offline.accelerate": accelerate})
    assert len(set(priorities)) > 30
    assert not any("priority" in key for line in metrics("run") for key in line)


def test_a_middleware_may_give_the_priorities_and_each_module_has_its_sampler():
    def prefer_even_rows(ctx):
        ctx.train_output = {"a/priority": (ctx.train_data["a"]["index"] % 2 == 0).float()}
        seen.append({module: batch["index"] for module, batch in ctx.train_data.items()})

    seen, data = [], samples.dataset(lengths=(10, 10))
    samplers = {"a": PrioritisedSampler(alpha=1), "b": Backwards()}
    fetcher = lambda: OfflineMemoryDataFetcher(CFG, {"a": data, "b": data}, sampler=samplers)  # noqa: E731
    pipelines.run(30, lambda: [fetcher(), prefer_even_rows])
    assert not any((each["a"] % 2).any() for each in seen[20:])
    assert seen[0]["b"].tolist() == list(range(19, 11, -1))


@pytest.mark.parametrize(
    ("sampler", "message"),
    [
        (PrioritisedSampler, "an object with a method sample"),
        (range(240), "an object with a method sample"),
        (Fixed([1, 2]), "must give 8 row numbers"),
        (Fixed(np.ones(8)), "must give 8 row numbers"),
        (Fixed([240] * 8), "gave row 240"),
        (Fixed(torch.full((8,), -1)), "gave row -1"),
        (Fixed(([0] * 8, [np.nan] * 8)), "weights that are finite"),
        (Fixed(([0] * 8, [1.0])), "must give 8 weights"),
    ],
)
def test_a_wrong_sampler_is_refused(sampler, message):
    with pytest.raises(OfflineError, match=message):
        batches(samples.dataset(), sampler=sampler)


@pytest.mark.parametrize(
    ("data", "offline", "message"),
    [
        (TrainingData(batch=samples.steps()), {}, "needs one OfflineDataset"),
        ([samples.dataset()] * 2, {"mix": [1, 1]}, "needs one OfflineDataset"),
        (samples.dataset(), {"keep_best": 0.5}, "best_episodes"),
        ([(1.0, 2.0)] * 9, {}, "tuples have no place"),
    ],
)
def test_data_that_cannot_be_sampled_is_refused(data, offline, message):
    with pytest.raises(OfflineError, match=message):
        batches(data, offline=offline, sampler=PrioritisedSampler())


def test_an_algorithm_with_no_priorities_is_refused():
    with pytest.raises(OfflineError, match="an algorithm with a critic"):
        train("bc", PrioritisedSampler(), settings=UNSCALED)


@pytest.mark.parametrize(
    ("then", "now", "message"),
    [
        (None, Backwards(), "had no sampler"),
        (Backwards(), None, "had a sampler"),
        (Backwards(), PrioritisedSampler(), "state of 1 Backwards"),
        (PrioritisedSampler(), PrioritisedSampler(0.5), "alpha: it was 0.6"),
    ],
)
def test_resuming_with_another_sampler_is_refused(then, now, message):
    train("td3_bc", then, 1)
    with pytest.raises(OfflineError, match=message):
        train("td3_bc", now, 2)


class Listening(Backwards):
    def __init__(self):
        super().__init__()
        self.heard = []

    def update(self, index, priority):
        self.heard.append((index.tolist(), priority.tolist()))


def test_each_batch_of_a_step_gets_its_own_priorities_and_one_with_no_update_gets_none():
    def update(ctx):
        ctx.train_output = {"priority": ctx.train_data["index"].tolist()}

    def middleware():
        fetcher = OfflineMemoryDataFetcher(CFG, samples.dataset(), sampler=sampler)
        return [fetcher, update, fetcher, update, fetcher]

    sampler = Listening()
    pipelines.run(2, middleware)
    assert [index[0] for index, _ in sampler.heard] == [239, 231, 215, 207]
    assert all(index == priority for index, priority in sampler.heard)


def test_called_by_hand_it_would_get_no_priorities():
    with pytest.raises(OfflineError, match="Pass its fetcher to task"):
        OfflineMemoryDataFetcher(CFG, samples.dataset(), sampler=Listening())(OfflineRLContext())


def test_online_it_chooses_the_logs_share_and_hears_of_that_alone():
    def note(ctx):
        seen.append((ctx.train_data["obs"].clone(), ctx.train_output["priority"]))

    def middleware():
        yield from (OfflineMemoryDataFetcher(cfg, data, sampler=sampler), OfflineTrainer(cfg, policy))
        yield from (OnlineCollector(cfg, policy, "Pendulum-v1"), note)

    settings = {**UNSCALED, "offline.online_after": 1, "offline.online_warm_up": 4, "offline.online_share": 0.25}
    settings["offline.env_actions"] = "as_logged"
    cfg, policy, data, _ = pipelines.set_up("td3_bc", settings, samples.dataset(action_size=1))
    sampler, seen = Listening(), []
    pipelines.run(3, middleware)
    assert [len(index) for index, _ in sampler.heard] == [16, 12, 12]
    for (index, heard), (obs, given) in zip(sampler.heard, seen, strict=True):
        assert heard == given[: len(index)]
        assert_same_bits(obs[: len(index)], data[index]["obs"])
