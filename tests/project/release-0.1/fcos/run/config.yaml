version: 1
trainer: robusttrain.recipes.detector:Detector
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
  backbone: test_resnet
  pretrained: false
  width: 64
  head_depth: 1
  image_size: null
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
run:
  dir: run
  seed: 0
  devices: 1
  max_restarts: 10
train:
  steps: 8
  epochs: null
  batch_size: 4
  batch_size_per_device: null
  micro_batch_size: null
  precision: fp32
  sync_bn: true
  sync_bn_exclude: []
  freeze:
    backbone: null
    head.classification_head.conv: null
    head.regression_head.conv: null
  init_from: start.safetensors
  channels_last: false
  compile: false
  deterministic: false
optim:
  name: sgd
  lr: 0.01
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
  ema_decay: 0.9
data:
  workers: 0
  shuffle: true
eval:
  every_steps: 4
  every_epochs: null
  batch_size: null
  monitor: null
  mode: auto
  patience: null
  weights: null
checkpoint:
  every_steps: null
  every_seconds: 300.0
  keep: 3
log:
  every_steps: 1
  tensorboard: false
  report: false
guards:
  hang_timeout: 300.0
  startup_timeout: null
  eval_timeout: null
  save_timeout: null
  max_skipped_steps: 5
  max_bad_samples: null
  memory_limit_gb: null
