"""d3rlpy's FQE of a traced policy, printed as JSON: python d3rlpy_fqe.py POLICY LOG GAMMA"""

import json
import sys
import time

import d3rlpy
import numpy as np
import torch

#: Its default of 100 steps between targets would carry value back only 100 steps in this time.
STEPS, TARGET_EVERY = 10_000, 25

policy, log = torch.jit.load(sys.argv[1]), dict(np.load(sys.argv[2]))
discrete, lengths = log["action"].dtype.kind != "f", log["lengths"]
last = np.zeros(lengths.sum(), bool)
last[lengths.cumsum() - 1] = True
dataset = d3rlpy.dataset.MDPDataset(log["obs"], log["action"], log["reward"], log["done"], last & (log["done"] == 0))
algo = (d3rlpy.algos.DiscreteBCConfig if discrete else d3rlpy.algos.BCConfig)().create()
algo.build_with_dataset(dataset)
algo.impl.inner_predict_best_action = lambda obs: policy(obs) if discrete else policy(obs).reshape(len(obs), -1)

d3rlpy.seed(0)
began = time.perf_counter()
config = d3rlpy.ope.FQEConfig(gamma=float(sys.argv[3]), target_update_interval=TARGET_EVERY)
fqe = (d3rlpy.ope.DiscreteFQE if discrete else d3rlpy.ope.FQE)(algo, config)
fqe.fit(dataset, STEPS, STEPS, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
starts = log["obs"][lengths.cumsum() - lengths]
value = float(fqe.predict_value(starts, fqe.predict(starts)).mean())
print(json.dumps({"value": value, "seconds": time.perf_counter() - began}))
