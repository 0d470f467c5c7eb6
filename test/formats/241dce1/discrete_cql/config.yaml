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
    encoder_hidden_size_list:
    - 8
    obs_shape: 3
    action_shape: 2
    num_quantiles: 3
    type: qrdqn
    import_names:
    - ding.model.template.q_learning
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
    learning_rate: 0.01
    target_update_freq: 2
    target_theta: 0.005
    ignore_done: false
    min_q_weight: 64.0
  collect:
    collector: {}
    n_sample: 8
    unroll_len: 1
    data_path: discrete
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
      replay_buffer_size: 10000
    eps:
      type: exp
      start: 0.95
      end: 0.1
      decay: 10000
  on_policy: false
  cuda: false
  multi_gpu: false
  bp_update_sync: true
  traj_len_inf: false
  type: discrete_cql
  priority: false
  priority_IS_weight: false
  discount_factor: 0.99
  nstep: 2
  cfg_type: DiscreteCQLPolicyDict
exp_name: discrete_cql
offline:
  steps: 3
  normalize_obs: true
  obs_layout: as_logged
seed: 0
