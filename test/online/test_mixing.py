"""Several sources in every batch."""

from pathlib import Path

import numpy as np
import pandas as pd
import pipelines
import pytest
import samples
import torch
from commands import refuse, succeed

from ding_ext import (
    FileStream,
    OfflineCheckpointer,
    OfflineDataset,
    OfflineError,
    OfflineEvaluator,
    OfflineStreamFetcher,
    OfflineTrainer,
    TrainingData,
    load_dataset,
    load_policy,
    make_policy,
)


def numbered(first, lengths, seed=0):
    columns = samples.steps(lengths, seed=seed)
    return {**columns, "row": columns["row"] + first}


def source(kind, first, lengths):
    columns = numbered(first, lengths, seed=first)
    dataset = OfflineDataset.from_arrays(**columns)
    if kind == "files":
        for index, episode in enumerate(samples.episodes_of(columns)):
            np.savez(f"{first}-{index}.npz", **episode)
        return FileStream(f"{first}-*.npz", lambda path: OfflineDataset.from_arrays(**np.load(path)), workers=0)
    table = {name: values.numpy() for name, values in dataset[:].items()}
    batches = [
        {name: values[start : start + 7] for name, values in table.items()} for start in range(0, len(dataset), 7)
    ]
    return {"memory": dataset, "shard": TrainingData(batch=table), "batches": batches}[kind]


def train(sources, steps, then=None, **settings):
    seen, settings = [], {"offline.mix": [1, 3], "offline.checkpoint_every": 5, **settings}
    cfg, policy, *_ = pipelines.set_up("td3_bc", settings)
    stages = lambda: (OfflineStreamFetcher(cfg, sources), OfflineTrainer(cfg, policy), OfflineCheckpointer(cfg, policy))  # noqa: E731
    pipelines.run(
        steps, lambda: [*stages(), lambda ctx: seen.append(ctx.train_data["row"].tolist()), *filter(None, [then])]
    )
    return np.array(seen), pipelines.weights(policy)


@pytest.mark.sampled
@pytest.mark.parametrize("kinds", ["memory memory", "memory files", "files batches", "shard memory"])
def test_each_source_has_its_share_its_epochs_and_its_place_in_a_checkpoint(kinds):
    def sources():
        return list(map(source, kinds.split(), (0, 1000), ((10, 10), (30,) * 4)))

    rows, weights = train(sources(), 20)
    for first, size, own in ((0, 20, rows[:, :4]), (1000, 120, rows[:, 4:])):
        assert (np.sort(own.reshape(-1, size)) == first + np.arange(size)).all()
    with pytest.raises(ZeroDivisionError):
        train(sources(), 20, pipelines.crash_at(13), exp_name="killed")
    later, resumed = train(sources(), 20, exp_name="killed", **{"offline.resume": True})
    assert (later == rows[10:]).all()
    pipelines.assert_same_bits(weights, resumed)


def test_one_scaling_is_fitted_and_each_source_is_scored():
    parts = [numbered(0, (30, 30)), {**numbered(0, (30,) * 4, seed=1), "logged_here_alone": np.ones(120)}]
    parts[1]["obs"], parts[1]["next_obs"] = parts[1]["obs"] + 50, parts[1]["next_obs"] + 50
    datasets = [OfflineDataset.from_arrays(**each) for each in parts]
    cfg, policy = make_policy("bc", datasets, mix=[0.5, 0.5], exp_name="run")
    middleware = lambda: (  # noqa: E731
        OfflineStreamFetcher(cfg, datasets),
        OfflineTrainer(cfg, policy),
        OfflineEvaluator(cfg, policy, datasets),
        OfflineCheckpointer(cfg, policy),
    )
    ctx = pipelines.run(3, middleware)
    every = np.concatenate([each["obs"] for each in parts])
    expected = (parts[0]["obs"][ctx.train_data["row"][:128]] - every.mean(0)) / every.std(0)
    np.testing.assert_allclose(ctx.train_data["obs"][:128], expected, atol=1e-4)
    errors = [np.square(load_policy("run").predict(each["obs"]) - each["action"]).mean() for each in parts]
    assert [ctx.eval_output[f"source_{index}/action_error"] for index in (0, 1)] == pytest.approx(errors, rel=1e-4)
    assert -ctx.eval_value == pytest.approx((errors[0] + 2 * errors[1]) / 3, rel=1e-4)


def table(weather, rows=60, **changes):
    random = np.random.default_rng(0)
    columns = dict(episode=np.arange(rows) // 10, heat=random.normal(size=rows), weather=np.resize(weather, rows))
    return pd.DataFrame({**columns, "action": np.resize(["off", "on"], rows), "reward": 1.0, **changes})


def test_the_command_mixes_tables_by_their_names_and_evaluates_on_all():
    table(["rain", "sun"]).to_csv("a.csv", index=False)
    table(["snow", "sun"], 200).iloc[:, ::-1].to_csv("b.csv", index=False)
    quick = "--set=offline.fqe_steps=10", "--set=offline.model_steps=5"
    flags = (
        "--data=a.csv",
        "--data=b.csv",
        "--column=obs=heat,weather",
        "--mix=80%, 20%",
        "--policy=discrete_iql",
        "--out=run",
        *quick,
    )
    out = succeed("train", *flags, "--steps=2")
    assert "source 0, 80% of each batch: a.csv" in out and "by source" in out and "rain, snow, sun" in out
    assert "Resuming" in succeed("train", "--resume", "--out=run", "--steps=4")
    assert succeed("evaluate", "run", "--json")["improvement"]["verdict"] == "unclear"
    assert load_policy("run").predict({"heat": 0, "weather": "snow"})[0] in ("off", "on")


@pytest.mark.parametrize(
    ("other", "flags", "message"),
    [
        (table(["sun"]).rename(columns={"heat": "cold"}), "--mix=1,1", "heat"),
        (table([1.5, 2.5]), "--mix=1,1", "weather holds numbers"),
        (table(["sun"], weight=2.0), "--mix=1,1 --column=weight=weight", "no column 'weight'"),
        (table(["sun"]), "--mix=1,1,1", "3 shares for 2"),
        (table(["sun"]), "--mix=1,0", "greater than 0"),
        (table(["sun"]), "--mix=1,nan", "offline.mix"),
        (table(["sun"]), "--mix=half,half", "not a list of shares"),
        (table(["sun"]), "--mix=1,0.00001", "less than one of 256 rows"),
    ],
)
def test_sources_that_disagree_and_wrong_shares_are_named(other, flags, message):
    table(["rain", "sun"]).to_csv("a.csv", index=False)
    other.to_csv("b.csv", index=False)
    assert message in refuse(
        "train",
        "--data=a.csv",
        "--data=b.csv",
        "--column=obs=heat,weather",
        "--policy=bc",
        *flags.split(),
        after_warnings=True,
    )
    assert not Path("runs").exists()


def test_a_script_is_told_what_does_not_mix():
    def named(name):
        return load_dataset(table(["sun"]).rename(columns={"heat": name}), columns={"obs": [name, "weather"]})

    wide = OfflineDataset.from_arrays(**samples.steps(obs_size=4))
    cases = {
        "Column obs is": ([samples.dataset(), wide], [1, 1]),
        r"Column obs is \[4\] in source 0": ([wide, source("files", 0, (10, 10))], [1, 1]),
        "no feature heat among cold": ([named("heat"), named("cold")], [1, 1]),
        "share of a batch": ([samples.dataset()] * 2, None),
        "a list of sources": (samples.dataset(), [1]),
        "map-style": ([samples.dataset(), torch.utils.data.TensorDataset(torch.ones(3))], [1, 1]),
    }
    for index, (message, (sources, mix)) in enumerate(cases.items()):
        with pytest.raises(OfflineError, match=message):
            train(sources, 1, exp_name=str(index), **{"offline.mix": mix})
