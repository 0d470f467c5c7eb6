import json
import sys
from pathlib import Path

import pytest
from commands import succeed
from jobs import Command
from pipelines import metrics


@pytest.mark.slow
def test_ray_data_and_object_refs_from_a_real_ray():
    succeed("collect", "Pendulum-v1", "runs/pendulum.hdf5", "--episodes", 3)
    with Command(sys.executable, Path(__file__).parents[2] / "ray_entry.py", STEPS="5") as command:
        assert command.wait() == 0 and "The final weights return -" in command.output, command.output
    assert metrics("runs/pendulum_ray", "eval")[-1]["eval/td_error"] > 0
    once_round = [*range(12), 0, 1, 2, 3]
    expected = {"iterator": once_round, "split": once_round, "references": [0, 1, 2], "lost": 1, "shuffled": True}
    assert json.loads(Path("found.json").read_text()) == expected
