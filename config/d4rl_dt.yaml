# The Hopper settings of Chen and others, 2021. rtg_target is 6000 for HalfCheetah and 5000 for Walker2d.
# ding-ext train config/d4rl_dt.yaml --data hopper_medium-v2.hdf5 --env Hopper-v5
exp_name: runs/d4rl_dt
policy:
  type: dt
  batch_size: 64
  learning_rate: 1e-4
  wt_decay: 1e-4
  warmup_steps: 10000
  clip_grad_norm_p: 0.25
  rtg_scale: 1000
  rtg_target: 3600
  model:
    n_blocks: 3
    h_dim: 128
    n_heads: 1
    context_len: 20
    drop_p: 0.1
offline:
  steps: 100000
  normalize_obs: true
  eval_every: 5000
  checkpoint_every: 25000
