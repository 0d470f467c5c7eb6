# The Hopper settings of An, Moon, Kim and Song, 2021. HalfCheetah and Walker2d take 10 critics.
# ding-ext train config/d4rl_edac.yaml --data hopper_medium-v2.hdf5 --env Hopper-v5
exp_name: runs/d4rl_edac
policy:
  type: edac
  model:
    ensemble_num: 50
    actor_head_layer_num: 2
    critic_head_layer_num: 3
  learn:
    batch_size: 256
    eta: 1.0
offline:
  steps: 3000000
  normalize_obs: false
  eval_every: 5000
  checkpoint_every: 25000
  reward_scale: 1  # the published settings are for rewards as they are logged
