# Boxes in clips, with a memory of the objects from earlier frames. docs/temporal.md explains it.
#   robusttrain fit configs/temporal.yaml                        generated clips, offline
#   robusttrain fit configs/temporal.yaml options.data=FOLDER    labelled frames, a folder per clip
trainer: robusttrain.recipes.temporal:Temporal

options:
  data: null
  memory: true          # false is the baseline: the same network sees each frame alone
  instances: 8          # how many objects are remembered
  max_detections: 16
  backbone: null        # a small one for CPUs; for real clips, try resnet18 with width 128
  pretrained: true      # a timm backbone's weights; or a file, or false
  width: 32
  image_size: null      # the longer side; null takes the images' own, up to 256
  augment:              # drawn once for each pass through a clip
    flip: 0.5
    vertical_flip: 0.5  # set 0 where up and down differ, as in a street
    color: 0.0
    zoom_out: 0.0
    scales: [1.0]

train:
  steps: 2000
  batch_size: 16        # clips that are followed side by side
  channels_last: true

optim:
  name: adamw
  lr: 0.005             # 0.001 suits a pretrained backbone
  weight_decay: 0.05
  schedule: cosine
  clip_norm: 5

data:
  workers: 1            # suits a CPU; on a GPU, use auto

eval:
  every_steps: 500

log:
  every_steps: 50
