"""Two small problems whose best policies change, and whose true values are known: a shop, and a machine."""

import numpy as np
import pandas as pd

OFFERS, SEGMENTS = np.array(["coupon", "none", "shipping"]), np.array(["new", "regular"])
#: The mean profit, by segment and offer. A large basket adds to it.
BEFORE = np.array([[3.0, 1.0, 2.0], [1.0, 3.0, 2.0]])
AFTER = np.array([[1.0, 2.0, 3.0], [1.0, 3.0, 2.0]])
SHOP = ["--bandit", "--column=obs=segment,basket", "--column=action=offer", "--column=reward=profit"]


def visitors(random, count):
    return pd.DataFrame({"segment": random.choice(SEGMENTS, count), "basket": random.uniform(10, 90, count).round(2)})


def mean_profit(market, rows, offers):
    return market[SEGMENTS.searchsorted(rows.segment), OFFERS.searchsorted(offers)] + rows.basket.to_numpy() / 100


def shop_log(count=1000):
    random = np.random.default_rng(0)
    rows, offers = visitors(random, count), random.choice(OFFERS, count)
    return rows.assign(
        offer=offers, profit=mean_profit(BEFORE, rows, offers) + random.normal(size=count), propensity=1 / 3
    )


SHIFTS, WORN = 4, 3
MACHINE = ["--column=obs=wear,shifts_left", "--column=action=job", "--column=reward=output", "--column=episode=machine"]


def machine_step(wear, job, price):
    """The mean output, and the next wear."""
    repairs = np.asarray(job) == "repair"
    wear = np.where(repairs, 0, wear)
    return WORN - wear - price * repairs, np.minimum(wear + 1, WORN)


def machines(random, count, price, choose):
    """Yield each shift's rows, jobs and outputs, and whether it is the last."""
    wear = random.integers(0, WORN + 1, count)
    for left in range(SHIFTS, 0, -1):
        rows = pd.DataFrame({"machine": np.arange(count), "wear": wear, "shifts_left": left})
        jobs = choose(rows)
        output, wear = machine_step(wear, jobs, price)
        yield rows, jobs, output + random.normal(0, 0.3, count), left == 1


def machine_log(price, count=300):
    random = np.random.default_rng(0)
    shifts = machines(random, count, price, lambda rows: random.choice(["repair", "run"], len(rows)))
    return pd.concat([rows.assign(job=jobs, output=output, terminated=last) for rows, jobs, output, last in shifts])


def machine_value(policy, price, discount=0.99):
    wear, total = np.arange(WORN + 1), 0.0
    for shift in range(SHIFTS):
        output, wear = machine_step(wear, policy.predict({"wear": wear, "shifts_left": SHIFTS - shift}), price)
        total += discount**shift * output.mean()
    return total
