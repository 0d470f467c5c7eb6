# The hopper-medium settings of Tarasov, Kurenkov, Nikulin and Kolesnikov, 2023. They tune both betas for each log.
# ding-ext train config/d4rl_rebrac.yaml --data hopper_medium-v2.hdf5 --env Hopper-v5
exp_name: runs/d4rl_rebrac
policy:
  type: rebrac
  model:
    hidden_sizes: [256, 256, 256]
  learn:
    batch_size: 1024
    actor_beta: 0.01
    critic_beta: 0.01
    learning_rate_actor: 1e-3
    learning_rate_critic: 1e-3
    target_theta: 0.005
    actor_update_freq: 2
    noise_sigma: 0.2
    noise_clip: 0.5
offline:
  steps: 1000000
  normalize_obs: false
  eval_every: 5000
  checkpoint_every: 25000
  reward_scale: 1  # the published settings are for rewards as they are logged
