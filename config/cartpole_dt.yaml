# ding-ext train config/cartpole_dt.yaml --data LOG
exp_name: runs/cartpole_dt
policy:
  type: dt  # it aims at the log's best return; rtg_target sets another
offline:
  steps: 10000
  env: CartPole-v1
