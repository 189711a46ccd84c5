version: 1
trainer: project.reading_trainers:Counter
options:
  data: boxes
  val_data: null
  format: auto
  classes: null
  train_split: null
  val_split: null
  val_fraction: 0.2
  split_seed: 0
  unlabelled: auto
  declared_size: auto
  exif_boxes: auto
  model: fcos
  backbone: resnet18
  pretrained: true
  width: 96
  head_depth: 2
  image_size: 32
  max_detections: 100
  augment:
    flip: 0.5
    vertical_flip: 0.0
    color: 0.5
    zoom_out: 0.2
    iou_crop: 0.2
    scales:
    - 0.8
    - 0.9
    - 1.0
    - 1.1
    - 1.2
    strong_until: 0.75
  balance_classes: false
run:
  dir: run
  seed: 0
  devices: 1
  max_restarts: 10
train:
  steps: 6
  epochs: null
  batch_size: 4
  batch_size_per_device: null
  micro_batch_size: null
  precision: fp32
  sync_bn: true
  sync_bn_exclude: []
  freeze: {}
  init_from: null
  channels_last: false
  compile: false
  deterministic: false
  continue_from: null
optim:
  name: sgd
  lr: 0.1
  lr_scaling: auto
  lr_multipliers: {}
  weight_decay: 0.0001
  momentum: 0.9
  nesterov: false
  betas:
  - 0.9
  - 0.999
  schedule: cosine
  warmup_steps: auto
  final_lr_ratio: 0.0
  poly_power: 0.9
  step_milestones:
  - 0.67
  - 0.89
  step_gamma: 0.1
  clip_norm: null
  ema_decay: null
data:
  workers: 0
  shuffle: true
  overfit_samples: null
eval:
  every_steps: null
  every_epochs: null
  batch_size: null
  monitor: null
  mode: auto
  patience: null
  weights: null
  split: val
checkpoint:
  every_steps: null
  every_seconds: 300.0
  keep: 3
log:
  every_steps: 10
  tensorboard: false
  report: false
  mlflow: null
  wandb: null
guards:
  hang_timeout: 300.0
  startup_timeout: null
  eval_timeout: null
  save_timeout: null
  max_skipped_steps: 5
  spike_factor: 25.0
  max_spikes: 5
  divergence: true
  on_out_of_memory: shrink
  max_bad_samples: null
  memory_limit_gb: null
