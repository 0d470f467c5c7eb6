"""Updates with d3rlpy at its default width of 256, sampling included: python d3rlpy_updates.py ALGORITHM ROWS COUNT"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import d3rlpy
import synthetic
from turns import take_turns

algos = d3rlpy.algos
config = {"td3_bc": algos.TD3PlusBCConfig, "cql": algos.CQLConfig, "bc": algos.BCConfig, "iql": algos.IQLConfig}
data = synthetic.columns(int(sys.argv[2]))
buffer = d3rlpy.dataset.MDPDataset(*(data[name] for name in ("obs", "action", "reward", "terminated", "truncated")))
algo = config[sys.argv[1]](batch_size=synthetic.BATCH).create()
algo.build_with_dataset(buffer)
take_turns(lambda: algo.update(buffer.sample_transition_batch(synthetic.BATCH)), int(sys.argv[3]), warm_up=1)
