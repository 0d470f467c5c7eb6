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
    twin_critic: true
    action_space: reparameterization
    ensemble_num: 2
    actor_head_hidden_size: 4
    critic_head_hidden_size: 4
    obs_shape: 3
    action_shape: 2
    critic_head_layer_num: 2
    type: edac
    import_names:
    - ding.model.template.edac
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
    learning_rate_q: 0.01
    learning_rate_policy: 0.01
    learning_rate_alpha: 0.0003
    target_theta: 0.005
    discount_factor: 0.99
    alpha: 1
    auto_alpha: true
    log_space: true
    target_entropy: null
    ignore_done: false
    init_w: 0.003
    multi_gpu: false
    learning_rate_value: 0.0003
    min_q_weight: 1.0
    with_q_entropy: true
    eta: 1.0
  collect:
    collector: {}
    n_sample: 1
    unroll_len: 1
    collector_logit: false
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
  type: edac
  priority: false
  priority_IS_weight: false
  random_collect_size: 10000
  transition_with_policy_data: true
  multi_agent: false
  cfg_type: EDACPolicyDict
exp_name: edac
offline:
  steps: 3
  normalize_obs: true
  obs_layout: as_logged
seed: 0
