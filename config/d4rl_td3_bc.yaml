# The locomotion settings of Fujimoto and Gu, 2021.
# ding-ext train config/d4rl_td3_bc.yaml --data hopper_medium-v2.hdf5 --env Hopper-v5
exp_name: runs/d4rl_td3_bc
policy:
  type: td3_bc
  learn:
    batch_size: 256
    learning_rate_actor: 3e-4
    learning_rate_critic: 3e-4
    target_theta: 0.005
    actor_update_freq: 2
    target_update_freq: 2
    grad_clip: null
    noise_sigma: 0.2
    alpha: 2.5
offline:
  steps: 1000000
  normalize_obs: true
  eval_every: 5000
  checkpoint_every: 25000
  reward_scale: 1  # the published settings are for rewards as they are logged
