import gymnasium
import numpy as np
import pipelines
import pytest
import samples
import torch

from ding_ext import OfflineDataset, OfflineError, OfflineEvaluator, load_policy


def test_it_runs_on_schedule_and_on_the_final_weights():
    scored = []
    pipelines.train(
        "bc", 11, {"offline.eval_every": 4}, then=lambda ctx: ctx.eval_output and scored.append(ctx.train_iter)
    )
    assert scored == [4, 8, 11]


def test_losses_and_action_error_are_means_over_all_rows_in_the_logs_units():
    columns = samples.steps([257, 300, 1, 411] * 4)
    data = OfflineDataset.from_arrays(**{**columns, "action": 5 * columns["action"]})
    _, ctx = pipelines.train("bc", 5, data=data, save=True)
    training, held_out = data.split(0.25)
    errors = load_policy("run").predict(held_out[:]["obs"]) - held_out[:]["action"].numpy()
    half_range = np.ptp(training[:]["action"].numpy(), axis=0) / 2
    assert len(held_out) > 512
    assert ctx.eval_output == pytest.approx(
        {"action_error": (errors**2).mean(), "total_loss": ((errors / half_range) ** 2).mean()}, rel=1e-5
    )
    assert ctx.eval_value == -ctx.eval_output["action_error"]


def test_action_match_and_cross_entropy():
    policy, ctx = pipelines.train("discrete_bc", 5, {"offline.normalize_obs": False})
    batch = pipelines.set_up("discrete_bc")[3][:]
    logits = policy._model(batch["obs"])["logit"]
    assert ctx.eval_value == ctx.eval_output["action_match"] == (logits.argmax(1) == batch["action"]).double().mean()
    assert ctx.eval_output["total_loss"] == pytest.approx(
        torch.nn.functional.cross_entropy(logits, batch["action"]).item()
    )


@pytest.mark.parametrize("steps", [1, 2])
def test_td3_bcs_actor_loss_is_reported_whichever_step_comes_next(steps):
    assert {"actor_loss", "critic_loss", "critic_twin_loss"} < set(pipelines.train("td3_bc", steps)[1].eval_output)


@pytest.mark.parametrize(("name", "frames"), [("discrete_bc", 1), ("discrete_bc", 3), ("discrete_dt", 1)])
def test_each_episode_has_its_own_seed_and_the_return_is_the_value(name, frames):
    settings = {"offline.env": "CartPole-v1", "offline.eval_episodes": 12, "offline.frame_stack": frames}
    _, ctx = pipelines.train(name, 3, settings, data=samples.dataset(discrete=True, obs_size=4), save=True)
    agent, env, returns = load_policy("run"), gymnasium.make("CartPole-v1"), []
    for seed in range(12):
        history, rewards, over = [env.reset(seed=seed)[0]] * frames, [], False
        while not over:
            obs = np.array([history[-frames:] if frames > 1 else history[-1]])
            obs, reward, terminated, truncated, _ = env.step(agent.predict(obs, reward=rewards[-1:] or None)[0])
            history, rewards, over = [*history, obs], [*rewards, reward], terminated or truncated
        returns.append(sum(rewards))
    assert len(set(returns)) > 1
    assert (ctx.eval_value, ctx.eval_output["episode_return_std"]) == pytest.approx((np.mean(returns), np.std(returns)))


@pytest.mark.parametrize(
    ("env", "message"),
    [("Pendulum-v9", "cannot make"), ("CartPole-v1", "does not match the data"), ("Pendulum-v1", "takes actions from")],
)
def test_the_wrong_environment_is_refused_at_the_first_step(env, message):
    with pytest.raises(OfflineError, match=message):
        pipelines.train("bc", 9, {"offline.env": env}, then=pipelines.crash_at(1))


def test_any_map_style_dataset_can_be_held_out_but_not_nothing():
    cfg, policy, _, held_out = pipelines.set_up("bc")
    by_rows, whole = (
        pipelines.run(1, lambda data=data: [OfflineEvaluator(cfg, policy, data)]) for data in (list(held_out), held_out)
    )
    assert by_rows.eval_output == whole.eval_output
    for nothing in (None, []):
        with pytest.raises(OfflineError, match=r"nothing to evaluate|no rows"):
            OfflineEvaluator(cfg, policy, nothing)
