"""A tiny run of each algorithm, as release 241dce1 stored it, and what that release made of it.

The fixtures were written by running this file with that release. Never write them again.
"""

import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pipelines
import pytest
import samples
import torch
from commands import succeed
from ding.framework import OfflineRLContext

import ding_ext
from ding_ext.run.migration import stored_config

STORED = Path(__file__).with_name("241dce1")
HEADS = {"model.actor_head_hidden_size": 4, "model.critic_head_hidden_size": 4}
RATES = {"learn.learning_rate_q": 0.01, "learn.learning_rate_policy": 0.01}
DT = {"model.h_dim": 4, "model.n_blocks": 1, "model.context_len": 2, "model.max_timestep": 8, "warmup_steps": 4}
#: name: (type, log, the policy's settings)
RUNS = {
    "bc": ("bc", "continuous", {"model.actor_head_hidden_size": 4}),
    "discrete_bc": ("bc", "discrete", {"model.encoder_hidden_size_list": [4]}),
    "td3_bc": ("td3_bc", "continuous", {**HEADS, "learn.learning_rate_actor": 0.01, "learn.target_theta": 0.3}),
    "iql": ("iql", "continuous", {"model.hidden_sizes": [4], "learn.actor_decay_steps": 8, "nstep": 2}),
    "cql": ("cql", "continuous", {**HEADS, **RATES, "learn.with_lagrange": True, "learn.lagrange_thresh": 1.0}),
    "discrete_cql": (
        "discrete_cql",
        "discrete",
        {
            "model.encoder_hidden_size_list": [8],
            "model.num_quantiles": 3,
            "learn.target_update_freq": 2,
            "nstep": 2,
            "learn.learning_rate": 0.01,
        },
    ),
    "bcq": ("bcq", "continuous", {name: [4, 4] for name in (*HEADS, "model.vae_hidden_dims")}),
    "edac": ("edac", "continuous", {**HEADS, **RATES, "model.ensemble_num": 2}),
    "dt": ("dt", "continuous", DT),
    "discrete_dt": ("dt", "discrete", DT),
}
OBS = samples.steps([5], seed=1)["obs"]


def outcome(run):
    """Its actions, its weights, and the last figures that it logged."""
    weights = torch.cat([each.flatten() for each in pipelines.saved(run)["model"].values()])
    figures = {name: value for line in pipelines.metrics(run)[-2:] for name, value in line.items()}
    return {
        "actions": ding_ext.load_policy(run).predict(OBS).tolist(),
        "weights": weights.double().round(decimals=7).tolist(),
        "figures": {name: value for name, value in figures.items() if not name.endswith("_time")},
    }


def assert_alike(found, expected, left_out=()):
    np.testing.assert_allclose(found["actions"], expected["actions"], atol=1e-4)
    np.testing.assert_allclose(found["weights"], expected["weights"], atol=2e-5)
    figures = {name: value for name, value in expected["figures"].items() if not name.endswith(left_out)}
    assert {name: found["figures"].get(name) for name in figures} == pytest.approx(figures, rel=1e-3, abs=1e-5)


def row_order():
    """Checksums of the first two epochs of a log that is too long to be shuffled in memory."""
    data, ctx = samples.dataset(lengths=[1000] * 300, obs_size=2), OfflineRLContext()
    fetcher = ding_ext.OfflineMemoryDataFetcher({"seed": 7, "policy": {"batch_size": len(data)}}, data)
    return [fetcher(ctx) or zlib.crc32(ctx.train_data["row"].numpy().tobytes()) for _ in range(2)]


@pytest.fixture
def expected():
    return json.loads((STORED / "expected.json").read_text())


@pytest.mark.parametrize("accelerate", [True, False])
@pytest.mark.parametrize("name", RUNS)
def test_a_released_run_acts_and_trains_on_as_it_did(name, accelerate, expected):
    for folder in (name, RUNS[name][1]):
        shutil.copytree(STORED / folder, folder)
    assert_alike(outcome(name), expected[name]["at 3"])
    succeed("train", "--resume", "--out", name, "--steps", 6, f"--set=offline.accelerate={accelerate}")
    left_out = ("kld_loss", "vae_loss") if name == "bcq" else ()  # the release reported its KL as a sum, not a mean
    assert_alike(outcome(name), expected[name]["at 6"], left_out)
    assert not np.allclose(expected[name]["at 3"]["weights"], expected[name]["at 6"]["weights"], atol=2e-4)


@pytest.mark.parametrize("name", ["td3_bc", "discrete_cql"])
def test_a_released_run_decides(name, expected):
    shutil.copytree(STORED / name, name)
    policy = ding_ext.load_policy(name)
    found = policy.decide(OBS, fallback="policy")
    np.testing.assert_allclose(found.iloc[:, :-3].squeeze(axis=1), expected[name]["at 3"]["actions"], atol=1e-4)
    assert found["familiar"].all() and (policy.decide(OBS, 0.5, 0)["propensity"] > 0).all()


def test_a_released_run_that_is_resumed_by_its_first_config_gets_no_newer_default(expected):
    for folder in ("td3_bc", "continuous"):
        shutil.copytree(STORED / folder, folder)
    Path("first.yaml").write_text(json.dumps({"policy": {**RUNS["td3_bc"][2], "learn.batch_size": 8}}))
    succeed("train", "first.yaml", "--data=continuous", "--policy=td3_bc", "--out=td3_bc", "--resume", "--steps=6")
    assert_alike(outcome("td3_bc"), expected["td3_bc"]["at 6"])


def test_a_released_run_with_a_setting_that_is_now_out_of_bounds_opens(expected):
    saved = pipelines.saved(STORED / "iql")
    saved["ding_ext"]["config"]["policy"]["learn"]["expectile"] = 5
    torch.save(saved, "odd.pth.tar")
    np.testing.assert_allclose(
        ding_ext.load_policy("odd.pth.tar").predict(OBS), expected["iql"]["at 3"]["actions"], atol=1e-4
    )


def test_a_released_config_is_given_the_settings_that_the_release_had_built_in():
    learn = {name: stored_config(STORED / name)["policy"]["learn"] for name in ("td3_bc", "bcq")}
    assert (learn["td3_bc"]["target_update_freq"], learn["td3_bc"]["grad_clip"]) == (1, 1.0)
    assert learn["bcq"]["kl_weight"] == 0.5 * 4  # a half for each latent


def test_a_released_config_with_no_policy_of_its_own_is_read():
    shutil.copytree(STORED / "td3_bc", "run")
    Path("run/config.yaml").write_text(json.dumps({"modules": {"a": {"policy": {"type": "td3_bc", "learn": {}}}}}))
    assert stored_config(Path("run"))["modules"]["a"]["policy"]["learn"]["target_update_freq"] == 1


def test_a_released_bcq_run_keeps_its_kl_weight_through_two_resumes(expected):
    for folder in ("bcq", "continuous"):
        shutil.copytree(STORED / folder, folder)
    for steps in (4, 6):
        succeed("train", "--resume", "--out", "bcq", "--steps", steps)
    np.testing.assert_allclose(outcome("bcq")["weights"], expected["bcq"]["at 6"]["weights"], atol=2e-5)


def test_the_order_of_a_long_epoch_is_the_released_one(expected):
    assert row_order() == expected["row order"]


def write():
    """From an empty working folder."""
    for log in ("continuous", "discrete"):
        np.savez(f"{log}.npz", **samples.steps([5] * 6, discrete=log == "discrete"))
        succeed("convert", f"{log}.npz", log)
        shutil.copytree(log, STORED / log)
    expected = {"row order": row_order()}
    for name, (kind, log, settings) in RUNS.items():
        settings = {**settings, "batch_size" if kind == "dt" else "learn.batch_size": 8}
        flags = [f"--set=policy.{key}={value}" for key, value in settings.items()]
        succeed("train", "--data", log, "--policy", kind, "--steps", 3, "--out", name, *flags)
        for path in (Path(name, "run.json"), Path(name, "config.yaml")):  # so that the fixture opens from any folder
            path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
        saved = pipelines.saved(name)
        saved["ding_ext"]["config"]["policy"]["collect"]["data_path"] = log
        torch.save(saved, Path(name, "ckpt/final.pth.tar"))
        shutil.copytree(name, STORED / name, ignore=shutil.ignore_patterns("events.*", ".lock", "best.*"))
        before = outcome(name)
        succeed("train", "--resume", "--out", name, "--steps", 6)
        expected[name] = {"at 3": before, "at 6": outcome(name)}
    (STORED / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    write()
