import numpy as np
import pipelines
import pytest
import samples
import torch
from ding.framework import OfflineRLContext

from ding_ext import OfflineDataset, OfflineError, OfflineEvaluator, load_policy
from ding_ext.algorithms.distributions import SquashedGaussian, TruncatedGaussian
from ding_ext.evaluation.ranking import ranking


def evaluator(name, settings=None, **options):
    cfg, policy, _, held_out = pipelines.set_up(name, {**pipelines.UNSCALED, **(settings or {})})
    return OfflineEvaluator(cfg, policy, held_out, **options), policy, held_out


def slow_critic(name, policy):
    """One row at a time, through the stock policy's own eval mode and model."""

    def act(obs):
        return policy.eval_mode.forward({0: obs, 1: obs})[0]["action"]

    def value(obs, action):
        if name == "discrete_cql":
            return policy._model(obs[None])["logit"][0, int(action)].item()
        pair = {"obs": torch.stack([obs, obs]), "action": torch.stack([action, action])}
        return np.mean([each[0].item() for each in policy._model(pair, mode="compute_critic")["q_value"]])

    return act, value


@pytest.mark.parametrize("name", ["td3_bc", "iql", "cql", "edac", "discrete_cql"])
def test_value_metrics_equal_a_slow_loop(name):
    scorer, policy, held_out = evaluator(name, {"offline.eval_batch_size": 13})
    act, value = slow_critic(name, policy)
    rows, gamma = [held_out[row] for row in range(len(held_out))], 0.99
    logged = np.array([value(row["obs"], row["action"]) for row in rows])
    own = np.array([value(row["obs"], act(row["obs"])) for row in rows])
    targets = [row["reward"] + gamma * ~row["done"] * value(row["next_obs"], act(row["next_obs"])) for row in rows]
    sums = [
        sum(gamma**ahead * each for ahead, each in enumerate(episode[step:]))
        for episode in (logged - own).reshape(2, 30)
        for step in range(30)
    ]
    expected = {
        "td_error": np.mean((logged - targets) ** 2),
        "mean_value": own.mean(),
        "initial_value": own[[0, 30]].mean(),
        "value_gap": (own - logged).mean(),
        "advantage_sum": np.mean(sums),
        "soft_opc": logged.reshape(2, 30)[held_out.episode_returns.argmax()].mean() - logged.mean(),
    }
    figures = scorer.evaluate()
    assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("name", ["iql", "rebrac", "discrete_iql"])
def test_value_metrics_are_in_the_unit_of_the_logs_rewards(name):
    columns = samples.steps(discrete=pipelines.POLICIES[name][1])
    logs = [OfflineDataset.from_arrays(**{**columns, "reward": unit * columns["reward"]}) for unit in (1, 128)]
    euros, cents = (pipelines.train(name, 5, data=each)[1].eval_output for each in logs)
    for key, power in {"td_error": 2, "mean_value": 1, "initial_value": 1, "value_gap": 1}.items():
        assert cents[key] == pytest.approx(128**power * euros[key], rel=1e-3), key


def test_own_metrics_a_self_supervised_loss_and_a_second_policy():
    pipelines.train("bc", 3, save=True, seed=1)
    own = {
        "per_row": lambda policy, batch: batch["reward"],
        "several": lambda policy, batch: {"one_loss": batch["obs"].mul_(0).sum() + 1, "rows": len(batch["obs"])},
    }
    scorer, policy, held_out = evaluator(
        "bc", {"offline.eval_batch_size": 25}, metrics=own, reference=load_policy("run")
    )
    policy._model.compute_self_supervised_loss = lambda batch: batch["next_obs"].square().mean()
    batch, figures = held_out[:], scorer.evaluate()
    distance = (policy._model(batch["obs"])["action"].detach().numpy() - load_policy("run").predict(batch["obs"])) ** 2
    expected = dict(per_row=batch["reward"].mean().item(), one_loss=1, rows=20, policy_distance=distance.mean())
    expected.update(self_supervised_loss=batch["next_obs"].square().mean().item())
    assert {key: figures[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert figures["total_loss"] == pytest.approx(figures["action_error"])
    assert (
        evaluator("bc", reference=pipelines.set_up("bc", pipelines.UNSCALED)[1])[0].evaluate()["policy_distance"]
        < 1e-10
    )


def test_modes():
    def figures(name, mode, **more):
        return evaluator(name, {"offline.eval_mode": mode, "offline.eval_batches": 20, **more})[0].evaluate()

    assert figures("own", "train")["action_error"] != figures("own", "inference")["action_error"]
    assert figures("own", "train") == figures("own", "train")
    assert figures("discrete_cql", "exploration", **{"offline.eval_noise": 1.0})["action_match"] == pytest.approx(
        0.5, abs=0.1
    )
    added = figures("td3_bc", "exploration", **{"offline.eval_noise": 0.3})["action_error"]
    assert added - figures("td3_bc", "inference")["action_error"] == pytest.approx(0.09, abs=0.06)


@pytest.mark.parametrize("mode", ["train", "exploration"])
def test_no_mode_or_estimator_changes_training(mode):
    settings = {
        "offline.eval_mode": mode,
        "offline.eval_every": 2,
        "offline.estimators": ["wdr"],
        "offline.fqe_steps": 5,
    }
    with pytest.warns(UserWarning, match="cannot support"):
        scored = pipelines.train("own", 4, settings)[0]
    pipelines.assert_same_bits(
        pipelines.weights(scored), pipelines.weights(pipelines.train("own", 4, evaluate=False)[0])
    )


@pytest.mark.parametrize(
    "choice", [TruncatedGaussian(torch.tensor([[0.8]]), 0.5, 1.0), SquashedGaussian(torch.tensor([[0.3]]), 0.5)]
)
def test_densities_add_up_to_1_and_match_the_draws(choice):
    grid = torch.linspace(-1, 1, 2001)
    density = choice.log_prob(grid[:, None]).exp()
    torch.manual_seed(0)
    draws = torch.cat([choice.sample() for _ in range(2000)])
    assert torch.trapezoid(density, grid) == pytest.approx(1, abs=1e-3)
    assert torch.trapezoid(density * grid, grid) == pytest.approx(draws.mean().item(), abs=0.03)


def test_a_set_number_of_batches_goes_on_where_it_stopped_and_is_counted():
    seen = []
    watch = {"rows": lambda _, batch: seen.append(batch["row"].tolist()) or 0}
    scorer, _, held_out = evaluator("bc", {"offline.eval_batches": 2, "offline.eval_batch_size": 20}, metrics=watch)
    scorer.evaluate(), scorer.evaluate()
    state, rows = scorer.state_dict(["position", "counters"]), held_out[:]["row"].view(3, 20).tolist()
    counters = scorer.counters
    assert seen == [*rows, rows[0]] and counters.pop("rows_per_second") > 0
    assert counters == dict(rows=40, batches=2, rows_lifetime=80, batches_lifetime=4, weights_number=0)
    other = evaluator("bc", {"offline.eval_batches": 2, "offline.eval_batch_size": 20}, metrics=watch)[0]
    other.load_state_dict(state), other.evaluate()
    assert set(state) == {"position", "counters"} and seen[4:] == rows[1:] and other.counters["rows_lifetime"] == 120


def test_older_weights_are_ignored_unless_forced():
    scorer, policy, _ = evaluator("bc")
    old, before = scorer.state_dict("weights"), scorer.evaluate()
    next(policy._model.parameters()).data.add_(1)
    scorer(OfflineRLContext(train_iter=5))
    after = scorer.evaluate()
    scorer.load_state_dict(old)
    assert scorer.evaluate() == after != before and scorer.counters["weights_number"] == 5
    scorer.load_state_dict(old, force=True)
    assert scorer.evaluate() == before and scorer.counters["weights_number"] == 0


def test_one_setting_picks_the_best_and_patience_ends_the_run_for_good():
    def train(resume):
        settings = {
            "offline.best_by": "-score",
            "offline.patience": 2,
            "offline.eval_every": 2,
            "offline.resume": resume,
        }
        cfg, policy, training, held_out = pipelines.set_up("bc", settings)
        scores = iter([5, 3, 4, 1, 2, 1, 0])
        scorer = OfflineEvaluator, (cfg, policy, held_out), {"metrics": {"score": lambda *_: next(scores)}}
        parts = [
            (pipelines.OfflineMemoryDataFetcher, (cfg, training), {}),
            (pipelines.OfflineTrainer, (cfg, policy), {}),
        ]
        parts += [scorer, (pipelines.OfflineCheckpointer, (cfg, policy), {})]
        return pipelines.run(100, lambda: [kind(*given, **named) for kind, given, named in parts])

    assert train(resume=False).train_iter == 12 and pipelines.saved("run", "best")["ding_ext"]["train_iter"] == 8
    with pytest.warns(UserWarning, match="stopped early"):
        assert train(resume=True).train_iter == 12


def test_fqe_can_pick_the_best():
    settings = {"offline.best_by": "fqe", "offline.fqe_steps": 300, "policy.discount_factor": 0.5}
    _, ctx = pipelines.train(
        "discrete_cql", 2, settings, data=samples.dataset(lengths=[10] * 40, discrete=True, obs_size=2, seed=1, noise=2)
    )
    assert ctx.eval_output["fqe_low"] < ctx.eval_value == ctx.eval_output["fqe"] < ctx.eval_output["fqe_high"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("bc", {"offline.metrics": ["td_eror"]}, "Did you mean td_error"),
        ("bc", {"offline.metrics": ["td_error"]}, "cannot give"),
        ("bc", {"offline.best_by": "action_eror"}, "Did you mean action_error"),
        ("dt", {"offline.best_by": "fqe"}, "history"),
    ],
)
def test_mistakes(name, settings, message):
    with pytest.raises(OfflineError, match=message):
        pipelines.train(name, 1, settings)


def test_ranking_goes_by_the_figures_own_words_and_by_what_all_modules_have():
    assert (
        ranking("gap_filler/episode_return", ["gap_filler/episode_return"])[1]
        == ranking("gaps_crossed", ["gaps_crossed"])[1]
        == 1
    )
    names = [
        "action_match",
        "action_error",
        "total_loss",
        "a/action_match",
        "a/total_loss",
        "b/action_error",
        "b/total_loss",
    ]
    assert ranking(None, names) == ("total_loss", -1)
