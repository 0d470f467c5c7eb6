"""Pricing the seats of a coach, day by day until it leaves. The best policy is known exactly, so any can be scored.

python -m dizoo_examples.fares runs/fares.csv    # write a log of the desk's pricing
python -m dizoo_examples.fares runs/fares        # score a run that was trained on it
"""

import itertools
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import binom

FARES = pd.Series({"saver": 19, "standard": 29, "peak": 45, "premium": 69})
#: What a traveller on each route would pay, and what each of the last ten days adds to that.
ROUTES = pd.DataFrame({"worth": [24, 34, 44], "rise": [0, 1, 2.5]}, ["seaside", "airport", "capital"])
RIVAL_FARES, DAYS, SEATS, ENQUIRIES, DISCOUNT = (20.0, 30.0, 40.0), 20, 16, 3, 0.99
#: From a table of situations to the chance of each fare, (rows, fares).
Policy = Callable[[pd.DataFrame], np.ndarray]


def on_sale(days_left: np.ndarray) -> np.ndarray:
    """(rows, fares). Saver fares close three days before departure."""
    return (FARES.index.to_numpy() != "saver") | (days_left[:, None] > 3)


def chance_to_buy(rows: pd.DataFrame) -> np.ndarray:
    route = ROUTES.loc[rows.route]
    worth = route.worth.to_numpy() + route.rise.to_numpy() * np.maximum(10 - rows.days_left.to_numpy(), 0)
    return expit(((worth + (rows.rival_fare.to_numpy() - 30) / 2)[:, None] - FARES.to_numpy()) / 7)


def desk(rows: pd.DataFrame) -> np.ndarray:
    """The logging policy raises the fare by the calendar alone, and a third of the time tries any other."""
    days_left = rows.days_left.to_numpy()
    usual, allowed = np.eye(len(FARES))[np.digitize(days_left, [13, 5])], on_sale(days_left)
    return usual * 2 / 3 + allowed / allowed.sum(1, keepdims=True) / 3


def situations(**columns: object) -> pd.DataFrame:
    rows = pd.DataFrame(columns)
    return rows.assign(on_sale=["|".join(FARES.index[flags]) for flags in on_sale(rows.days_left.to_numpy())])


def make_log(trips: int = 3000, seed: int = 0) -> pd.DataFrame:
    """A row for each trip and day, newest first, as a database might give them. Some rival fares were not noted."""
    random, days = np.random.default_rng(seed), []
    routes, seats = random.choice(ROUTES.index, trips), np.full(trips, SEATS)
    departures = pd.Timestamp("2025-02-01") + pd.to_timedelta(random.integers(0, 300, trips), "D")
    for days_left in range(DAYS, 0, -1):
        rivals = random.choice(RIVAL_FARES, trips)
        rows = situations(route=routes, days_left=days_left, seats_left=seats, rival_fare=rivals)
        fare = (random.random((trips, 1)) > desk(rows).cumsum(1)[:, :-1]).sum(1)
        sold = np.minimum(random.binomial(ENQUIRIES, chance_to_buy(rows)[np.arange(trips), fare]), seats)
        rows = rows.assign(fare=FARES.index[fare], revenue=sold * FARES.to_numpy()[fare])
        rows = rows.assign(trip=np.arange(trips), date=departures - pd.Timedelta(days=days_left))
        days.append(rows.assign(terminated=(sold == seats) | (days_left == 1), truncated=False)[seats > 0])
        seats = seats - sold
    log = pd.concat(days).sort_values("date", ascending=False, kind="stable", ignore_index=True)
    return log.assign(rival_fare=log.rival_fare.mask(random.random(len(log)) < 0.02))


def revenue(policy: Policy | None) -> float:
    """A trip's expected discounted revenue, by dynamic programming. With no policy, the most that can be had."""
    grid = pd.DataFrame(itertools.product(range(len(ROUTES)), range(1, SEATS + 1), RIVAL_FARES))
    route, seats, rival = (grid[column].to_numpy() for column in grid)
    later, wanted = np.zeros((len(ROUTES), SEATS + 1)), np.arange(ENQUIRIES + 1)
    sold = np.minimum(wanted, seats[:, None])[:, None]  # (rows, 1, demand)
    for days_left in range(1, DAYS + 1):
        rows = situations(route=ROUTES.index[route], days_left=days_left, seats_left=seats, rival_fare=rival)
        earned = sold * FARES.to_numpy()[:, None] + DISCOUNT * later[route[:, None, None], seats[:, None, None] - sold]
        values = (binom.pmf(wanted, ENQUIRIES, chance_to_buy(rows)[..., None]) * earned).sum(2)
        values *= on_sale(rows.days_left.to_numpy())
        now = values.max(1) if policy is None else (values * policy(rows)).sum(1)
        later[:, 1:] = now.reshape(len(ROUTES), SEATS, -1).mean(2)
    return float(later[:, SEATS].mean())


def revenue_of_run(run: str | Path) -> float:
    from ding_ext import load_policy

    policy = load_policy(run)
    return revenue(lambda rows: policy.predict(rows)[:, None] == FARES.index.to_numpy())


if __name__ == "__main__":
    target = Path(sys.argv[1])
    if target.is_dir():
        print(f"Revenue a trip: the desk {revenue(desk):.1f}, this run {revenue_of_run(target):.1f}", end=", ")
        print(f"and at best {revenue(None):.1f}.")
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        make_log().to_csv(target, index=False)
        print(f"Wrote {target}.")
