# ding-ext train config/pendulum_iql.yaml --data LOG
exp_name: runs/pendulum_iql
policy:
  type: iql
  learn:
    expectile: 0.7
    inverse_temperature: 3.0
offline:
  steps: 10000
  env: Pendulum-v1
