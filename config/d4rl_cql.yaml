# The locomotion settings of Kumar, Zhou, Tucker and Levine, 2020. For medium logs min_q_weight is 10.
# ding-ext train config/d4rl_cql.yaml --data hopper_medium-v2.hdf5 --env Hopper-v5
exp_name: runs/d4rl_cql
policy:
  type: cql
  model:
    actor_head_layer_num: 2
    critic_head_layer_num: 2
  learn:
    batch_size: 256
    learning_rate_q: 3e-4
    learning_rate_policy: 1e-4
    learning_rate_alpha: 1e-4
    alpha: 1.0
    min_q_weight: 5.0
    num_actions: 10
offline:
  steps: 1000000
  normalize_obs: false
  eval_every: 5000
  checkpoint_every: 25000
  reward_scale: 1  # the published settings are for rewards as they are logged
