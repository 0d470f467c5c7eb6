import pytest
import shops
from commands import succeed

from dizoo_examples import fares

FARES = "episode=trip", "step=date", "action=fare", "reward=revenue", "action_mask=on_sale"


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A function from a table and flags to a run's folder."""

    def train(table, *flags, steps=3):
        folder = tmp_path_factory.mktemp("trained")
        table.to_parquet(folder / "log.parquet")
        quick = f"--steps={steps}", "--set=offline.accelerate=false", "--set=offline.eval_batches=1"
        succeed("train", "--data", folder / "log.parquet", "--out", folder / "run", *quick, *flags)
        return folder / "run"

    return train


@pytest.fixture(scope="session")
def shop_run(trained):
    return trained(shops.shop_log(), *shops.SHOP, "--policy=discrete_linear", steps=200)


@pytest.fixture(scope="session")
def fares_run(trained):
    columns = [f"--column={each}" for each in (*FARES, "obs=route,days_left,seats_left,rival_fare")]
    return trained(fares.make_log(30), *columns, "--policy=bc")
