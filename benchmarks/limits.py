"""Limits: how often their intervals hold the truth, and a budget on Hillstrom's e-mail experiment.

python benchmarks/limits.py --seeds 20
python benchmarks/limits.py --hillstrom hillstrom.csv.gz
"""

import argparse
import warnings

import numpy as np
import pandas as pd

from ding_ext import estimate_return, fit, load_dataset
from ding_ext.errors import OfflineWarning

FEATURES = ["recency", "history_segment", "history", "mens", "womens", "zip_code", "newbie", "channel"]
NO_MAIL, BUDGET = "No E-Mail", 0.3


def hillstrom(path, seed):
    """Train on 70% of the customers with no policy named. Arms were drawn at random, so the rest give a paired sum."""
    table = pd.read_csv(path).sample(frac=1, random_state=seed)
    table["mailed"] = 1 * (table["segment"] != NO_MAIL)
    known, fresh = table[:44_800], table[44_800:]
    reading = dict(bandit=True, columns=dict(obs=FEATURES, action="segment", reward="visit"), limits={"mailed": BUDGET})
    policy = fit(known, seed=seed, **reading)
    chosen = policy.predict(fresh[FEATURES])
    visits = fresh["visit"] * (chosen == fresh["segment"]) / fresh.groupby("segment")["visit"].transform("size")
    rates = fresh.groupby("segment")["visit"].mean()
    at_random = rates[NO_MAIL] + BUDGET * (rates.drop(NO_MAIL) - rates[NO_MAIL])
    print(f"Mailed {np.mean(chosen != NO_MAIL):.2%}. Visits {visits.sum():.4f}.")
    print(f"Visits under a random 30%: {at_random.round(4).to_dict()}")
    print(f"Paired sum over the log: {visits.sum() - fresh['visit'].mean():+.4f}")
    for name, rows in (("held-out", known), ("fresh", fresh)):
        found = estimate_return(policy, load_dataset(rows, **reading))
        gain, (limit,) = found.improvement, found.limits
        print(
            f"On the {name} rows: {gain.value:+.4f} ({gain.low:+.4f} to {gain.high:+.4f}), {gain.verdict}. "
            f"Mailed {limit.value:.4f} ({limit.low:.4f} to {limit.high:.4f}), {limit.status}."
        )


def coupons(seed):
    """A coupon costs money only if it is redeemed, which also earns the reward. Eight of the ten features are noise."""
    random, names = np.random.default_rng(seed), [f"x{place}" for place in range(10)]

    def customers(count):
        rows = pd.DataFrame(random.normal(size=(count, 10)), columns=names)
        return rows, 1 / (1 + np.exp(1 - rows["x0"] * (seed % 2) - np.abs(rows["x1"]) * (seed % 2) / 2))

    (rows, redeems), (later, will_redeem) = customers(3000), customers(50_000)
    given = random.random(len(rows)) < 0.5
    spend = given * (random.random(len(rows)) < redeems)
    table = rows.assign(action=1 * given, spend=1.0 * spend, reward=spend + random.normal(0, 0.5, len(rows)))
    log = load_dataset(table, bandit=True, columns={"obs": names}, limits={"spend": 0.12})
    policy = fit(log, "discrete_linear", steps=100, seed=seed)
    yield "coupons, trained", estimate_return(policy, log).limits[0], np.mean(policy.predict(later) * will_redeem)


def heater(policy, random, episodes, steps=60):
    level, rows = random.normal(0, 0.5, episodes), []
    for step in range(steps):
        action = policy(level)
        after = 0.8 * level + 0.5 * np.tanh(action) + random.normal(0, 0.25, episodes)
        outcomes = dict(reward=after, hot=1 * (after > 1.2), fuel=np.abs(action) * random.gamma(4, 0.25, episodes))
        rows.append(pd.DataFrame(dict(episode=range(episodes), step=step, obs=level, action=action, **outcomes)))
        level = after
    return pd.concat(rows)


def machine(policy, random, episodes, steps=30):
    """Running fast wears it out, a worn one makes scrap, and it may break down, which ends the episode."""
    wear, alive, rows = random.random(episodes), np.ones(episodes, bool), []
    for step in range(steps):
        fast = policy(wear)
        after = np.clip(0.8 * wear + 0.3 * fast + random.normal(0, 0.05, episodes), 0, None)
        ends = random.random(episodes) < 0.01 + 0.05 * wear**2
        outcomes = dict(reward=1.0 + fast, scrap=1 * (random.random(episodes) < 0.15 * wear**2), fast=1 * fast)
        row = dict(episode=range(episodes), step=step, obs=wear, action=1 * fast, terminated=ends, **outcomes)
        rows.append(pd.DataFrame(row)[alive])
        wear, alive = after, alive & ~ends
    return pd.concat(rows)


def episodes(seed):
    random = np.random.default_rng(seed)
    aims = random.uniform(-0.5, 1.5, 100)
    tasks = {
        heater: (
            lambda level: 0.6 * (aims - level) + 0.3 * aims + random.normal(0, 0.5, 100),
            [lambda level, aim=aim: 0.6 * (aim - np.ravel(level)) + 0.3 * aim for aim in (0.5, 0.9)],
            100,
            ["hot", "fuel"],
        ),
        machine: (
            lambda wear: random.random(300) < 0.5,
            [lambda wear, most=most: 1 * (np.ravel(wear) < most) for most in (0.5, 0.9)],
            300,
            ["scrap", "fast"],
        ),
    }
    for task, (logger, policies, count, columns) in tasks.items():
        log = load_dataset(task(logger, random, count), limits=dict.fromkeys(columns, 1.0))
        for policy in policies:
            truth = task(policy, np.random.default_rng(1000), 5000)
            for limit in estimate_return(policy, log, discount=1).limits:
                yield f"{task.__name__}, {limit.name}", limit, truth[limit.name].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hillstrom", metavar="PATH")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", choices=["coupons", "episodes"])
    flags = parser.parse_args()
    warnings.simplefilter("ignore", OfflineWarning)
    if flags.hillstrom:
        for seed in range(flags.seeds):
            hillstrom(flags.hillstrom, seed)
        return
    kinds = [each for each in (coupons, episodes) if flags.only in (None, each.__name__)]
    found = pd.DataFrame(
        dict(task=name, truth=truth, trusted=limit.trusted, holds=limit.low <= truth <= limit.high)
        | dict(error=abs(limit.value - truth), half_width=(limit.high - limit.low) / 2, kept=limit.status == "kept")
        for seed in range(flags.seeds)
        for kind in kinds
        for name, limit, truth in kind(seed)
    )
    print(found.groupby("task").mean().join(found.groupby("task").size().rename("cases")).round(4).to_string())


if __name__ == "__main__":
    main()
