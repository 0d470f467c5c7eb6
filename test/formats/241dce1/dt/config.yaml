env:
  manager:
    episode_num: .inf
    max_retry: 1
    retry_type: reset
    auto_reset: true
    step_timeout: null
    reset_timeout: null
    retry_waiting_time: 0.1
    cfg_type: BaseEnvManagerDict
  stop_value: 10000000000
  n_evaluator_episode: 4
policy:
  model:
    state_dim: 3
    act_dim: 2
    continuous: true
    n_blocks: 1
    h_dim: 4
    context_len: 2
    n_heads: 1
    drop_p: 0.1
    max_timestep: 8
  learn:
    learner:
      train_iterations: 1000000000
      dataloader:
        num_workers: 0
      log_policy: true
      hook:
        load_ckpt_before_run: ''
        log_show_after_iter: 100
        save_ckpt_after_iter: 10000
        save_ckpt_after_run: true
      cfg_type: BaseLearnerDict
    resume_training: false
  collect:
    collector: {}
    data_path: continuous
  eval:
    evaluator:
      eval_freq: 1000
      render:
        render_freq: -1
        mode: train_iter
      figure_path: null
      cfg_type: InteractionSerialEvaluatorDict
      stop_value: 10000000000
      n_episode: 4
  other:
    replay_buffer: {}
  on_policy: false
  cuda: false
  multi_gpu: false
  bp_update_sync: true
  traj_len_inf: false
  type: dt
  priority: false
  obs_shape: 4
  action_shape: 2
  rtg_scale: 4.596089404076338
  max_eval_ep_len: 1000
  batch_size: 8
  wt_decay: 0.0001
  warmup_steps: 4
  context_len: 20
  learning_rate: 0.001
  cfg_type: DTPolicyDict
  rtg_target: 4.596089404076338
  evaluator_env_num: 1
  clip_grad_norm_p: 0.25
  state_mean: 0.0
  state_std: 1.0
exp_name: dt
offline:
  steps: 3
  normalize_obs: true
  obs_layout: as_logged
seed: 0
