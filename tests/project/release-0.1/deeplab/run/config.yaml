version: 1
trainer: robusttrain.recipes.deeplab:DeepLab
options:
  data: masks
  val_data: null
  images: null
  masks: null
  val_fraction: 0.2
  split_seed: 0
  classes: []
  label_map: null
  ignore_value: auto
  mask_frame: auto
  model: deeplabv3plus
  backbone: test_resnet
  output_stride: 16
  pretrained: false
  image_size: auto
  resize: true
  tile_size: auto
  scale_range:
  - 0.7
  - 1.5
  flip: horizontal
  color_jitter: 0.2
  loss: ce+dice
  class_weights: null
  focal_gamma: 2.0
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
    aspp: null
    backbone: null
    decoder: null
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
