# The YOLO detector on COCO 2017, with the usual settings of its kind. NOT YET REPRODUCED here.
#
#   robusttrain fit configs/yolo_coco.yaml options.data=coco
#
# The folder holds train2017/, val2017/ and annotations/instances_{train,val}2017.json.
# The batch is for 8 GPUs. For medium and large, raise mixup to 0.5 or more.
trainer: robusttrain.recipes.yolo:YOLO

options:
  data: coco
  size: nano
  pretrained: false
  image_size: 640
  augment:
    color: 1.0
    mosaic: 1.0
    mixup: 0.1
    scales: [0.5, 0.75, 1.0, 1.25, 1.5]
    strong_until: 0.95  # the last 15 epochs have no mosaic

train:
  epochs: 300
  batch_size: 256
  channels_last: true

optim:
  name: adamw
  lr: 0.004
  weight_decay: 0.05
  schedule: cosine
  warmup_steps: 1000
  final_lr_ratio: 0.05
  clip_norm: 10
  ema_decay: 0.9998

eval:
  every_epochs: 10
