# The locomotion settings of Kostrikov, Nair and Levine, 2021.
# ding-ext train config/d4rl_iql.yaml --data hopper_medium-v2.hdf5 --env Hopper-v5
exp_name: runs/d4rl_iql
policy:
  type: iql
  learn:
    batch_size: 256
    expectile: 0.7
    inverse_temperature: 3.0
    actor_decay_steps: 1000000
offline:
  steps: 1000000
  normalize_obs: false
  eval_every: 5000
  checkpoint_every: 25000
  reward_range: 1000  # rewards are scaled so that the best and worst returns lie this far apart
