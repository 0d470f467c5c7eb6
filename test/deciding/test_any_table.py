"""On drawn tables with untidy cells, every way to decide gives what `predict` gives for the clean ones."""

import drawn_tables
import numpy as np
import pandas as pd
import pytest
from commands import succeed

import ding_ext


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::ding_ext.errors.OfflineWarning")
@pytest.mark.parametrize("history", [0, 2])
@pytest.mark.parametrize(
    ("kind", "seed"), [*(("labels", seed) for seed in range(1, 7)), ("numbers", 3), ("mixed", 1), ("mixed", 4)]
)
def test_frames_records_and_files(kind, seed, history):
    table = drawn_tables.draw_mixed(seed) if kind == "mixed" else drawn_tables.draw(seed, kind == "labels")
    name = "discrete_iql" if kind == "labels" else "iql"
    policy = ding_ext.fit(table.log, name, steps=5, columns=table.columns, history=history, held_out=0, out="run")
    names = list(np.ravel(table.columns["action"]))
    taken = {name: table.log[name].to_numpy()[: len(table.clean)] for name in names}
    clean, rows = table.clean.assign(**taken), table.untidy.assign(**taken)
    wanted, records = pd.DataFrame(policy.predict(clean, history=clean)), rows.to_dict("records")
    rows.to_csv("in.csv", index=False)
    succeed("predict", "run", "in.csv", "out.parquet", "--fallback", "policy")
    found = [
        pd.read_parquet("out.parquet"),
        *(policy.decide(each, history=each, fallback="policy") for each in (rows, records)),
        *([] if history else [pd.concat([policy.decide([each], fallback="policy") for each in records])]),
    ]
    for each in found:
        assert each["error"].isna().all() and each["familiar"].tolist() == found[0]["familiar"].tolist()
        for name, (_, column) in zip(names, wanted.items(), strict=True):
            cells = column.tolist()
            assert each[name].tolist() == (pytest.approx(cells, 1e-3, 1e-4) if column.dtype.kind == "f" else cells)
    assert set(policy.decide(rows, 1.0, 0).dropna(subset=names).index) == set(rows.index)
