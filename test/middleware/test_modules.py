"""Several policies in one job."""

import numpy as np
import pipelines
import pytest
import samples
from commands import refuse, succeed
from pipelines import assert_same_bits, metrics, saved

from ding_ext import (
    OfflineCheckpointer,
    OfflineError,
    OfflineEvaluator,
    OfflineMemoryDataFetcher,
    OfflineTrainer,
    load_policy,
)

DATA = {"bc": dict(lengths=[3] * 4), "discrete_cql": dict(lengths=[40] * 8, discrete=True, obs_size=5)}


def train(out, change=lambda training, policies, held_out: None, then=lambda ctx: None, resume=False):
    made = {name: pipelines.set_up(name, data=samples.dataset(**options)) for name, options in DATA.items()}
    modules = {name: {"policy": cfg.policy, "offline": cfg.offline} for name, (cfg, *_) in made.items()}
    cfg = {"exp_name": out, "modules": modules, "offline": {"checkpoint_every": 4, "resume": resume, "fqe_steps": 2}}
    policies, training, held_out = ({name: each[part] for name, each in made.items()} for part in (1, 2, 3))
    change(training, policies, held_out)
    parts = [
        (OfflineMemoryDataFetcher, training),
        (OfflineTrainer, policies),
        (OfflineEvaluator, policies, held_out),
        (OfflineCheckpointer, policies),
    ]
    return pipelines.run(9, lambda: [*(part(cfg, *given) for part, *given in parts), then])


def test_each_module_learns_as_it_would_alone_with_full_batches_and_its_own_metrics():
    ctx = train("both")
    assert [len(batch["obs"]) for batch in ctx.train_data.values()] == [16, 16]
    for name, options in DATA.items():
        data = samples.dataset(**options)
        _, alone = pipelines.train(name, 9, {"exp_name": name}, data=data, save=True)
        assert_same_bits(saved("both")["modules"][name]["model"], saved(name)["model"])
        assert {key: ctx.eval_output[f"{name}/{key}"] for key in alone.eval_output} == alone.eval_output
        assert np.array_equal(
            *(each.predict(data[:]["obs"]) for each in (load_policy("both", module=name), load_policy(name)))
        )
    train_losses, held_out_losses = (
        [output[f"{name}/total_loss"] for name in DATA] for output in (ctx.train_output, ctx.eval_output)
    )
    assert ctx.train_output["total_loss"] == pytest.approx(np.mean(train_losses))
    assert ctx.eval_output["total_loss"] == pytest.approx(np.average(held_out_losses, weights=[3, 80]))
    assert "the modules bc, discrete_cql. Name one" in refuse("evaluate", "both")
    assert "Wrote" in succeed("report", "both")


def test_resuming_is_exact():
    train("whole")
    with pytest.raises(ZeroDivisionError):
        train("broken", then=pipelines.crash_at(6))
    train("broken", resume=True)
    assert_same_bits(*({name: saved(run)["modules"][name]["model"] for name in DATA} for run in ("whole", "broken")))
    assert metrics("whole", "eval") == metrics("broken", "eval")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda training, *_: training.pop("bc"), "'bc' has a policy, but no data"),
        (lambda training, *_: training.update(bc=[]), "'bc' has no data"),
        (
            lambda _, __, held_out: held_out.update(bcc=held_out["bc"]),
            "'bcc' has held-out data, but no policy. Did you mean bc",
        ),
        (lambda _, policies, __: policies.pop("bc"), "'bc' has a config, but no policy"),
    ],
)
def test_an_unknown_or_empty_module_is_refused_by_name(change, message):
    with pytest.raises(OfflineError, match=message):
        train("run", change)
