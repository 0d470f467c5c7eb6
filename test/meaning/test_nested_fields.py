"""A feature with a dotted name is found in nested records."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from ding_ext import OfflineError
from ding_ext.spec.features import Category, Feature
from ding_ext.spec.inputs import read
from ding_ext.spec.processor import Processor
from ding_ext.spec.spec import Spec

FEATURES = (
    Feature("c.user.age"),
    Category("c.url.0.weather", categories=("", "rain", "sun")),
    Feature("c.url.hour", gaps=True),
    Feature("c.room=No. 5", gaps=True),
    Feature("v1.2.size", gaps=True),
    Feature("c.place", (2,)),
    Feature("price"),
)
RECORDS = [
    {
        "c": {"user": {"age": 30}, "url": [{"weather": "sun", "hour": 9}], "room=No. 5": 1, "place": [1, 2]},
        "v1.2": {"size": 7},
        "price": 5,
        "unused": [4, 2, 1],
    },
    {"c": {"user": {"age": 41}, "url": [], "place": [3, 4]}, "price": 6},
]
VALUES = np.array([[30, 2, 9, 1, 7, 1, 2, 5], [41, 0, np.nan, np.nan, np.nan, 3, 4, 6]])


def values_of(given):
    processor = Processor(Spec(FEATURES, table=True), obs_shapes={"obs": [8]})
    return read(given, processor, []).obs.to(torch.float64)


@pytest.mark.parametrize("form", [list, pd.DataFrame, pa.Table.from_pylist])
def test_records_in_any_container(form):
    np.testing.assert_array_equal(values_of(form(RECORDS)), VALUES)


@pytest.mark.parametrize("form", [dict, pd.Series, lambda record: [record]])
@pytest.mark.parametrize("row", [0, 1])
def test_one_record(form, row):
    np.testing.assert_array_equal(values_of(form(RECORDS[row])), VALUES[[row]])


def test_flat_columns_with_the_dotted_names():
    flat = dict(zip([each.name for each in FEATURES], [30, "sun", 9, 1, 7, [1, 2], 5], strict=True))
    for given in (flat, [flat], pd.DataFrame([flat])):
        np.testing.assert_array_equal(values_of(given), VALUES[:1])
    with pytest.raises(OfflineError, match=r"needs a column c\.url\.hour"):
        values_of(pd.DataFrame([flat]).drop(columns="c.url.hour"))


def test_a_missing_number_that_the_log_always_had_is_refused():
    with pytest.raises(OfflineError, match=r"nested field c\.user\.age"):
        values_of([RECORDS[0], {"c": {"place": [3, 4]}, "price": 6}])
