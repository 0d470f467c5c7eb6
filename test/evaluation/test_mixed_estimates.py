"""Estimates for actions of labels and numbers, against the heater's known profit."""

import heater
import numpy as np
import pandas as pd
import pytest

from ding_ext import estimate_return, load_dataset
from ding_ext.errors import DataError, SettingError

pytestmark = pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
FRESH = heater.table(20_000, seed=1)


def log_of(table, **columns):
    return load_dataset(table, columns={**heater.COLUMNS, **columns}, bandit=True)


def always(fuel, power):
    return lambda rows: pd.DataFrame({"fuel": fuel, "power": np.full(len(rows), power)})


@pytest.mark.parametrize("columns", [{}, {"action_prob": "chance"}])
def test_the_interval_holds_the_truth_with_logged_or_estimated_propensities(columns):
    log, truth = log_of(heater.table(3000), **columns), heater.worth(FRESH, heater.best(FRESH))
    found = estimate_return(heater.best, log)
    assert found.trusted and found.low < truth < found.high < found.low + 0.2
    assert found.improvement.verdict == "better"
    assert found.improvement.best_constant.name.split(",")[0] in ("electric", "gas")

    gain = estimate_return(heater.best, log, against="wood,50").improvement
    assert gain.low < truth - heater.worth(FRESH, always("wood", 50)(FRESH)) < gain.high
    # The log has this power, and this fuel, but never the two together.
    assert not estimate_return(always("electric", 84.0), log).trusted
    assert "'coal'" in " ".join(estimate_return(always("coal", 50.0), log).warnings)
    with pytest.raises(SettingError, match="'coal' as its fuel"):
        estimate_return(heater.best, log, against={"fuel": "coal", "power": 50})
    with pytest.raises(DataError, match="part power is missing"):
        estimate_return(lambda rows: heater.best(rows)[["fuel"]], log)


def test_propensities_that_leave_out_the_density_are_found_out():
    table = heater.table(2000).assign(chance=lambda rows: rows["chance"] * 60)
    found = estimate_return(heater.best, log_of(table, action_prob="chance"))
    assert "contradicts its propensities" in " ".join(found.warnings)


def test_a_mask_holds_for_the_best_constant_and_is_held_against_a_policy():
    table = heater.table(2000)
    no_gas = (table["fuel"] != "gas") & (np.arange(len(table)) % 2 == 0)
    log = log_of(table.assign(may=np.where(no_gas, "electric|wood", "electric|gas|wood")), action_mask="may")

    def careful(rows):
        return heater.best(rows).where(rows["may"].str.contains("gas"), always("electric", 30.0)(rows))

    assert "the mask forbids" in " ".join(estimate_return(heater.best, log).warnings)
    found = estimate_return(careful, log)
    assert found.low < heater.worth(table, careful(table.assign(may=np.where(no_gas, "", "gas")))) < found.high


def test_labels_alone_are_judged_as_a_list_of_their_combinations():
    table = heater.table(2000).assign(level=lambda rows: np.where(rows["power"] > 50, "high", "low"))
    found = estimate_return(
        lambda rows: {"level": "low", "fuel": ["electric"] * len(rows)}, log_of(table, action=["fuel", "level"])
    )
    truth = heater.profit(0.5, 0, np.linspace(15, 50, 100)).mean()
    assert found.trusted and found.low < truth < found.high
