"""Updates with d3rlpy at width 256, sampling included: python d3rlpy_updates.py ALGORITHM ROWS COUNT [DEVICE]

On a GPU it compiles its update and replays it as a CUDA graph.
"""

import sys
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import d3rlpy
import synthetic
from turns import take_turns

algos, device = d3rlpy.algos, sys.argv[4] if len(sys.argv) > 4 else "cpu"
with_layer_norm = d3rlpy.models.VectorEncoderFactory([256, 256], use_layer_norm=True)
config = {
    "td3_bc": algos.TD3PlusBCConfig,
    "cql": algos.CQLConfig,
    "bc": algos.BCConfig,
    "iql": algos.IQLConfig,
    "rebrac": partial(algos.ReBRACConfig, critic_encoder_factory=with_layer_norm),
    "awac": algos.AWACConfig,
}
data = synthetic.columns(int(sys.argv[2]))
buffer = d3rlpy.dataset.MDPDataset(*(data[name] for name in ("obs", "action", "reward", "terminated", "truncated")))
algo = config[sys.argv[1]](batch_size=synthetic.BATCH, compile_graph=device != "cpu").create(f"{device}:0")
algo.build_with_dataset(buffer)
take_turns(lambda: algo.update(buffer.sample_transition_batch(synthetic.BATCH)), int(sys.argv[3]), warm_up=1)
