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
    action_space: regression
    actor_head_hidden_size: 4
    critic_head_hidden_size: 4
    obs_shape: 3
    action_shape: 2
    type: continuous_qac
    import_names:
    - ding.model.template.qac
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
    learning_rate_actor: 0.01
    learning_rate_critic: 0.0003
    ignore_done: false
    target_theta: 0.3
    discount_factor: 0.99
    actor_update_freq: 2
    noise: false
    noise_sigma: 0.2
    noise_range:
      min: -0.5
      max: 0.5
    alpha: 2.5
  collect:
    collector: {}
    unroll_len: 1
    noise_sigma: 0.1
    data_path: continuous
  eval:
    evaluator:
      eval_freq: 5000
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
  type: td3_bc
  priority: false
  priority_IS_weight: false
  random_collect_size: 25000
  transition_with_policy_data: false
  action_space: continuous
  reward_batch_norm: false
  multi_agent: false
  cfg_type: TD3BCPolicyDict
exp_name: td3_bc
offline:
  steps: 3
  normalize_obs: true
  obs_layout: as_logged
seed: 0
