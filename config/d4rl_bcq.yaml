# The settings of Fujimoto, Meger and Precup, 2019.
# ding-ext train config/d4rl_bcq.yaml --data hopper_medium-v2.hdf5 --env Hopper-v5
exp_name: runs/d4rl_bcq
policy:
  type: bcq
  model:
    actor_head_hidden_size: [400, 300]
    critic_head_hidden_size: [400, 300]
    vae_hidden_dims: [750, 750]
    phi: 0.05
  learn:
    batch_size: 100
    learning_rate_q: 1e-3
    learning_rate_policy: 1e-3
    learning_rate_vae: 1e-3
    lmbda: 0.75
offline:
  steps: 1000000
  normalize_obs: false
  eval_every: 5000
  checkpoint_every: 25000
  reward_scale: 1  # the published settings are for rewards as they are logged
