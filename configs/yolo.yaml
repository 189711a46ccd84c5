# Boxes with a small real-time detector. docs/yolo.md explains every option.
#   robusttrain fit configs/yolo.yaml                       a generated demo, offline
#   robusttrain fit configs/yolo.yaml options.data=FOLDER   COCO, VOC, YOLO and more
trainer: robusttrain.recipes.yolo:YOLO

options:
  data: null
  size: nano            # or tiny, small, medium, large
  backbone: csp         # trained from scratch; or a timm model, such as resnet18
  pretrained: true      # a timm backbone's weights; or a file of them, or false
  image_size: null      # the longer side; null takes the images' own, up to 640
  augment:
    flip: 0.5           # set 0 where left and right differ, as in text
    vertical_flip: 0.0  # set 0.5 for microscopy and aerial views
    color: 0.5
    mosaic: 1.0
    mixup: 0.1
    scales: [0.6, 0.8, 1.0, 1.2, 1.4]
    strong_until: 0.85  # after this fraction of the run, only the flips are applied

train:
  epochs: 100
  batch_size: 8
  channels_last: true

optim:
  name: adamw
  lr: 0.003
  weight_decay: 0.05
  schedule: cosine
  clip_norm: 10
  ema_decay: 0.998
