"""d3rlpy's TD error and action error for TD3+BC over a log: python d3rlpy_metrics.py ROWS"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import d3rlpy
import synthetic
from turns import take_turns

data = synthetic.columns(int(sys.argv[1]))
buffer = d3rlpy.dataset.MDPDataset(*(data[name] for name in ("obs", "action", "reward", "terminated", "truncated")))
algo = d3rlpy.algos.TD3PlusBCConfig().create()
algo.build_with_dataset(buffer)
evaluators = d3rlpy.metrics.TDErrorEvaluator(), d3rlpy.metrics.ContinuousActionDiffEvaluator()
take_turns(lambda: [evaluator(algo, buffer) for evaluator in evaluators], 1, warm_up=0)
