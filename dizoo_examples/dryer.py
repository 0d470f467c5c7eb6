"""Grain dryers, each with a belt speed to choose beside the burner's set point, a dead time, and a limit on wet grain.

python -m dizoo_examples.dryer runs/dryer.csv    # write the historian's log of the operators
python -m dizoo_examples.dryer runs/dryer        # play a run that was trained on it
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

#: The tonnes that each speed carries in a step, and what the gas for a burner at 100 degrees costs at each tariff.
BELTS = pd.Series({"slow": 8.0, "normal": 10.0, "fast": 12.0})
GAS = pd.Series({"off_peak": 18.0, "peak": 32.0})
#: The fee for a tonne, the steps that grain takes to reach the outlet, and the most moisture that a buyer takes, in %.
FEE, DEAD_TIME, WETTEST = 4.0, 6, 15.0
COOLEST, HOTTEST = 50.0, 150.0
#: From each dryer's present row, and the earlier rows of the log, to a table of `belt` and `burner`.
Controller = Callable[[pd.DataFrame, pd.DataFrame], pd.DataFrame]


def drying(inlet: np.ndarray, tonnes: np.ndarray) -> np.ndarray:
    """The points of moisture that each degree above 40 takes out, in the usual weather."""
    return inlet / tonnes / 18


def profit(tariff: pd.Series, tonnes: np.ndarray, burner: np.ndarray) -> np.ndarray:
    return FEE * tonnes - GAS[tariff].to_numpy() * ((burner - 20) / 80) ** 2


def play(controller: Controller, dryers: int = 80, steps: int = 288, seed: int = 0) -> pd.DataFrame:
    """A row for each dryer and ten minutes. How well the air dries drifts with the weather, which nobody logs."""
    random = np.random.default_rng(seed)
    log: list[pd.DataFrame] = []
    inlet, outlet, weather = random.normal([22, 13.5, 1], [1.5, 0.3, 0.04], (dryers, 3)).T
    peak, on_the_belt = random.random(dryers) < 0.5, [outlet] * DEAD_TIME
    for step in range(steps):
        time = pd.Timestamp("2025-09-01") + pd.Timedelta(minutes=10 * step)
        rows = pd.DataFrame({"dryer": [f"dryer-{each:02d}" for each in range(dryers)], "time": time})
        rows = rows.assign(inlet=inlet.round(2), outlet=outlet.round(2), tariff=GAS.index[peak * 1])
        chosen = controller(rows, pd.concat(log[-32:]) if log else rows[:0])
        tonnes, burner = BELTS[chosen.belt].to_numpy(), chosen.burner.to_numpy(float).clip(COOLEST, HOTTEST).round(1)
        arriving, *on_the_belt = *on_the_belt, inlet - weather * drying(inlet, tonnes) * (burner - 40)
        outlet = 0.6 * outlet + 0.4 * arriving + random.normal(0, 0.1, dryers)
        rows = rows.assign(belt=chosen.belt.to_numpy(), burner=burner, too_wet=(outlet > WETTEST) * 1)
        log.append(rows.assign(profit=profit(rows.tariff, tonnes, burner).round(3)))
        inlet = 22 + 0.97 * (inlet - 22) + random.normal(0, 0.36, dryers)
        weather = 1 + 0.99 * (weather - 1) + random.normal(0, 0.0056, dryers)
        peak ^= random.random(dryers) < 1 / 48
    return pd.concat(log, ignore_index=True)


def operators(seed: int = 0) -> Controller:
    """Each shift has its own belt speed and its own aim, and sets the burner roughly by the inlet's moisture."""
    random = np.random.default_rng([seed, 1])
    shift: dict[str, np.ndarray] = {}

    def control(rows: pd.DataFrame, earlier: pd.DataFrame) -> pd.DataFrame:
        changes = random.random(len(rows)) < (1 / 24 if len(earlier) else 1)
        for name, new in (("belt", random.choice(BELTS.index, len(rows))), ("aim", random.uniform(12, 15, len(rows)))):
            shift[name] = np.where(changes, new, shift.get(name, new))
        burner = 40 + (rows.inlet - shift["aim"]) / drying(rows.inlet, BELTS[shift["belt"]].to_numpy())
        return pd.DataFrame({"belt": shift["belt"], "burner": burner + random.normal(0, 5, len(rows))})

    return control


def engineer(rows: pd.DataFrame, earlier: pd.DataFrame, aim: float = 14.6) -> pd.DataFrame:
    """Knows the dryer. It works out the weather from the grain that has come out, and takes the best belt speed."""
    weather = np.full(len(rows), 0.95)
    if len(earlier) > (DEAD_TIME + 2) * len(rows):
        inlet, outlet, burner, tonnes = (
            np.reshape(each, (-1, len(rows)))
            for each in (earlier.inlet, earlier.outlet, earlier.burner, BELTS[earlier.belt])
        )
        arrived = (np.vstack([outlet[1:], rows.outlet]) - 0.6 * outlet)[DEAD_TIME:] / 0.4
        usual = (drying(inlet, tonnes) * (burner - 40))[:-DEAD_TIME]
        weather = (inlet[:-DEAD_TIME] - arrived)[-12:].sum(0) / usual[-12:].sum(0)
    tonnes, inlet = BELTS.to_numpy()[:, None], rows.inlet.to_numpy()
    burners = 40 + (inlet - aim) / (weather * drying(inlet, tonnes))
    best = profit(rows.tariff, tonnes, burners).argmax(0)
    return pd.DataFrame({"belt": BELTS.index[best], "burner": burners[best, np.arange(len(rows))]})


def make_log(seed: int = 0) -> pd.DataFrame:
    return play(operators(seed), seed=seed)


def truth(controller: Controller) -> dict[str, float]:
    """The profit a step, and the share of steps that end too wet."""
    return play(controller, dryers=200, seed=1000)[["profit", "too_wet"]].mean().round(4).to_dict()


if __name__ == "__main__":
    target = Path(sys.argv[1])
    if target.is_dir():
        from ding_ext import load_policy

        policy = load_policy(target)
        print("The operators:", truth(operators()))
        print("This run:", truth(lambda rows, earlier: policy.predict(rows, history=earlier)))
        print("An engineer:", truth(engineer))
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        make_log().to_csv(target, index=False)
        print(f"Wrote {target}.")
