# RT-DETR with its published optimizer settings. docs/detection.md explains every option.
#   pip install "transformers>=5" scipy                       the `detr` extra
#   robusttrain fit configs/rtdetr.yaml options.data=FOLDER   COCO, VOC, YOLO and more
# Without data it trains from scratch on a generated demo set, offline.
trainer: robusttrain.recipes.rtdetr:RTDETR

options:
  data: null
  model: PekingU/rtdetr_r18vd   # a hub name or a folder, such as facebook/detr-resnet-50
  pretrained: true
  image_size: null              # null takes the checkpoint's own: 640 for RT-DETR
  augment:
    flip: 0.5
    color: 0.5
    zoom_out: 0.5
    iou_crop: 0.8
    scales: [0.75, 0.875, 1.0, 1.125, 1.25]
    strong_until: 0.9           # after this fraction of the run, only the flips are applied

train:
  epochs: 72
  batch_size: 16

optim:
  name: adamw
  lr: 0.0001
  lr_multipliers: {backbone: 0.1}
  weight_decay: 0.0001
  schedule: constant
  clip_norm: 0.1
  ema_decay: 0.9999
