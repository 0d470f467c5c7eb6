# ding-ext train config/cartpole_discrete_cql.yaml --data LOG
exp_name: runs/cartpole_discrete_cql
policy:
  type: discrete_cql
offline:
  steps: 10000
  env: CartPole-v1
