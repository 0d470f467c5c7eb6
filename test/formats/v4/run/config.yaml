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
    hidden_sizes:
    - 2
    obs_shape: 3
    action_shape: 2
    type: iql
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
    batch_size: 4
    expectile: 0.7
    inverse_temperature: 3.0
    max_weight: 100.0
    learning_rate_actor: 0.0003
    learning_rate_critic: 0.0003
    actor_decay_steps: null
    discount_factor: 0.99
    target_theta: 0.005
  collect:
    collector: {}
    data_path: dataset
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
  cfg_type: IQLPolicyDict
  nstep: 1
  type: iql
  schema: '{"features": [{"name": "obs", "kind": "number", "shape": [3], "categories":
    [], "gaps": false, "names": []}], "table": true, "precise": false, "timed": false,
    "action": "action", "action_names": [], "choices": [], "mask": null, "mask_lists":
    false, "mask_columns": [], "mask_order": [], "payoff": "reward", "cost": false,
    "rewarded": true, "reward_scale": 1.1696286427473663, "reward_shift": 0.0, "bandit":
    false, "reward_outliers": []}'
offline:
  fqe_steps: 2
  steps: 3
  normalize_obs: true
  obs_layout: as_logged
  scale_actions: true
exp_name: run
seed: 0
