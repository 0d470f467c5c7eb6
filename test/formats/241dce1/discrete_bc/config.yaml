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
    obs_shape: 3
    action_shape: 2
    encoder_hidden_size_list:
    - 4
    dueling: false
    type: discrete_bc
    import_names:
    - ding.model.template.bc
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
    learning_rate: 0.001
    lr_decay: false
    decay_epoch: 30
    decay_rate: 0.1
    warmup_lr: 0.0001
    warmup_epoch: 3
    optimizer: Adam
    momentum: 0.9
    weight_decay: null
    ce_label_smooth: false
    show_accuracy: false
    tanh_mask: false
  collect:
    collector: {}
    unroll_len: 1
    noise: false
    noise_sigma: 0.2
    noise_range:
      min: -0.5
      max: 0.5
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
    replay_buffer: {}
  on_policy: false
  cuda: false
  multi_gpu: false
  bp_update_sync: true
  traj_len_inf: false
  type: bc
  continuous: false
  action_shape: 19
  cfg_type: BehaviourCloningPolicyDict
exp_name: discrete_bc
offline:
  steps: 3
  normalize_obs: true
  obs_layout: as_logged
seed: 0
