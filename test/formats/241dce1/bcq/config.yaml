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
    actor_head_hidden_size:
    - 4
    - 4
    critic_head_hidden_size:
    - 4
    - 4
    phi: 0.05
    obs_shape: 3
    action_shape: 2
    vae_hidden_dims:
    - 4
    - 4
    type: bcq
    import_names:
    - ding.model.template.bcq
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
    update_per_collect: 1
    batch_size: 8
    learning_rate_q: 0.001
    learning_rate_policy: 0.001
    learning_rate_vae: 0.001
    ignore_done: false
    target_theta: 0.005
    discount_factor: 0.99
    lmbda: 0.75
    init_w: 0.003
  collect:
    collector: {}
    unroll_len: 1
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
    replay_buffer:
      replay_buffer_size: 1000000
  on_policy: false
  cuda: false
  multi_gpu: false
  bp_update_sync: true
  traj_len_inf: false
  type: bcq
  priority: false
  priority_IS_weight: false
  random_collect_size: 10000
  nstep: 1
  cfg_type: BCQPolicyDict
exp_name: bcq
offline:
  steps: 3
  normalize_obs: true
  obs_layout: as_logged
seed: 0
