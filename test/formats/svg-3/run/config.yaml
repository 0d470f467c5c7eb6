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
    - 4
    obs_shape: 5
    action_shape: 1
    discrete: false
    type: svg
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
    batch_size: 256
    cloning_updates: 1
    rollouts: 8
    td_lambda: 0.95
    pessimism: 1.0
    clone_weight: 0.2
    range_weight: 30.0
    learning_rate_actor: 0.002
    learning_rate_critic: 0.002
    discount_factor: 0.99
    average_rate: 0.01
    ensemble_updates: 20
    horizon: 10
  collect:
    collector: {}
    data_path: log.csv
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
  cfg_type: SVGPolicyDict
  type: svg
  schema: '{"features": [{"name": "level", "kind": "number", "shape": [], "categories":
    [], "gaps": false, "names": []}, {"name": "gauge", "kind": "number", "shape":
    [], "categories": [], "gaps": true, "names": []}, {"name": "shift", "kind": "category",
    "shape": [], "categories": ["day", "night"], "gaps": false, "names": []}], "table":
    true, "precise": false, "timed": false, "action": "action", "action_names": [],
    "choices": [], "mask": null, "mask_lists": false, "mask_columns": [], "mask_order":
    [], "payoff": "reward", "cost": false, "rewarded": true, "reward_scale": 0.12155665889239631,
    "reward_shift": 0.0, "bandit": false, "reward_outliers": []}'
offline:
  held_out: 0
  columns:
    obs:
    - level
    - gauge
    - shift
  steps: 3
  normalize_obs: true
  obs_layout: as_logged
  scale_actions: true
exp_name: run
seed: 0
