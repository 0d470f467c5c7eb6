"""A limited column reaches the batches of the right steps, or is refused."""

import h5py
import numpy as np
import pandas as pd
import pytest

from ding_ext import FileStream, OfflineDataset, load_dataset
from ding_ext.data.dataset.fitting import with_limit_prices
from ding_ext.data.dataset.views import ViewSpec
from ding_ext.data.formats.convert import convert
from ding_ext.errors import DataError, OfflineWarning, SettingError
from ding_ext.spec.spec import from_json

LIMITS = {"Too Hot": 0.1, "fuel": 2.0}


def table(episodes=6, steps=5):
    """Both limited columns follow from the observation, so that any batch can be checked."""
    obs = np.arange(episodes * steps)
    columns = {"episode": obs // steps, "obs": obs + 0.5, "action": obs % 3 + 0.25, "reward": obs % 4 * 1.0}
    return pd.DataFrame({**columns, "terminated": obs % steps == steps - 1, "fuel": 2.0 * obs, "Too Hot": obs % 7 == 0})


def assert_aligned(batch):
    obs = np.reshape(batch["obs"], -1) - 0.5
    np.testing.assert_array_equal(np.reshape(batch["limited"], (-1, 2)), np.column_stack([obs % 7 == 0, 2 * obs]))


@pytest.mark.parametrize("suffix", ["csv", "parquet", "jsonl", "npz", "h5"])
def test_each_format_gives_the_columns_through_convert_splits_and_views(tmp_path, suffix):
    rows, path = table(), tmp_path / f"log.{suffix}"
    if suffix == "npz":
        np.savez(path, **rows)
    elif suffix == "h5":
        with h5py.File(path, "w") as file:
            file.update({name: rows[name].to_numpy() for name in rows})
    elif suffix == "jsonl":
        rows.to_json(path, orient="records", lines=True)
    else:
        getattr(rows.sample(frac=1, random_state=0).assign(step=lambda rows: rows.index), f"to_{suffix}")(
            path, index=False
        )
    convert(path, tmp_path / "converted", False, limits=LIMITS)
    for dataset in (load_dataset(path, limits=LIMITS), load_dataset(tmp_path / "converted")):
        assert dataset.log.spec.objective.bounds == LIMITS and len(dataset) == len(rows)
        assert [feature.name for feature in dataset.log.spec.features] == ["obs"]
        for part in dataset.split(0.3):
            assert_aligned(part.n_step(3, 0.9)[:])
            np.testing.assert_array_equal(part.limited, part[:]["limited"])


def test_a_dataset_that_is_read_already_takes_limits(tmp_path):
    assert_aligned(load_dataset(table()).with_limits(LIMITS)[:])
    assert load_dataset(table()).with_limits(LIMITS).checksum() == load_dataset(table(), limits=LIMITS).checksum()
    table().to_csv(tmp_path / "log.csv", index=False)
    convert(tmp_path / "log.csv", tmp_path / "converted", False)
    assert_aligned(load_dataset(tmp_path / "converted", limits=LIMITS)[:])
    arrays = OfflineDataset.from_arrays(obs=np.ones((3, 2)), action=[1.5, 2, 3], terminated=[0, 0, 1], wear=[4, 5, 6])
    assert arrays.with_limits({"wear": 1, "action": 2}).limited.tolist() == [[1.5, 4], [2, 5], [3, 6]]
    with pytest.raises(DataError, match=r"no column 'tear'.*wear"):
        arrays.with_limits({"tear": 1})
    with pytest.raises(DataError, match="different limits"):
        OfflineDataset.join([arrays, arrays.with_limits({"wear": 1})])


def test_a_stream_has_them(tmp_path):
    for episode, rows in table().groupby("episode"):
        rows.to_csv(tmp_path / f"{episode}.csv", index=False)
    stream = FileStream(tmp_path, lambda path: load_dataset(path, limits=LIMITS), epochs=1, workers=0)
    (rows,) = stream
    assert len(rows["obs"]) == 30
    assert_aligned(rows)


def test_they_move_with_the_reward():
    rows = table()
    lagged = pd.concat(
        [rows.assign(**rows[["action", "reward", *LIMITS]].shift()) for _, rows in rows.groupby("episode")]
    )
    lagged = lagged.astype({"Too Hot": float})
    with pytest.warns(OfflineWarning, match="lagged"):
        assert_aligned(load_dataset(lagged, limits=LIMITS)[:])
    with pytest.raises(DataError, match="where the log is first read"):
        load_dataset(lagged.fillna(0), lagged=True).with_limits(LIMITS)
    outcomes = pd.DataFrame({"episode": range(6), "obs": 99.0, "terminated": True, "fuel": 1000.0})
    both = pd.concat([rows.assign(terminated=False), outcomes]).sort_values("episode", kind="stable")
    assert load_dataset(both, limits={"fuel": 1}).limited.sum() == rows["fuel"].sum() + 6000


@pytest.mark.parametrize(
    ("cell", "message"), [(None, "row 3, has no value"), ("lots", "fuel, at row 3"), (np.inf, "fuel has inf")]
)
def test_a_gap_or_a_text_is_refused(tmp_path, cell, message):
    rows = table().astype({"fuel": object})
    rows.loc[3, "fuel"] = cell
    rows.to_csv(tmp_path / "log.csv", index=False)
    with pytest.raises(DataError, match=f"{message}.*It has a limit"):
        load_dataset(tmp_path / "log.csv", limits=LIMITS)


def test_mistakes():
    with pytest.raises(DataError, match=r"no column 'fuell' to limit.*fuel"):
        load_dataset(table(), limits={"fuell": 1})
    for limits in ({"fuel": float("nan")}, {"fuel": "much"}, ["fuel"], {str(each): 1 for each in range(9)}):
        with pytest.raises(SettingError, match="limits"):
            load_dataset(table(), limits=limits)
    decisions = table().drop(columns=["episode", "terminated"])
    with pytest.raises(SettingError, match="cannot be a feature too"):
        load_dataset(decisions, bandit=True, columns={"obs": ["obs", "fuel"]}, limits={"fuel": 1})
    with pytest.warns(OfflineWarning, match="is a feature too"):
        load_dataset(table(), columns={"obs": ["obs", "fuel"]}, limits={"fuel": 1})


def test_a_nested_field_keeps_its_name_in_a_config():
    rows = table().assign(info=[{"cost": row} for row in range(30)])
    for limits in ({"info.cost": 3}, {"info": {"cost": 3}}):
        assert load_dataset(rows, limits=limits).limited[:, 0].tolist() == list(range(30))


def test_a_price_is_taken_off_the_reward():
    rows = table()
    dataset = load_dataset(rows, limits={"fuel": 20})
    spec = from_json(with_limit_prices(dataset.log.spec, dataset.log, 3.0).to_json())
    expected = rows["reward"] - 3 * rows["reward"].std() / rows["fuel"].std() * (rows["fuel"] - 20)
    for each in (dataset, dataset.with_limits(LIMITS)):
        np.testing.assert_allclose(each.viewed(ViewSpec(spec=spec))[:]["reward"], expected, atol=1e-4)
