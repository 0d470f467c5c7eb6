# ding-ext train config/pendulum_td3_bc.yaml --data LOG
exp_name: runs/pendulum_td3_bc
policy:
  type: td3_bc
  learn:
    batch_size: 256
    alpha: 2.5  # higher trusts the critic more, and the log less
offline:
  steps: 10000
  env: Pendulum-v1
