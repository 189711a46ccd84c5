# Boxes with one of torchvision's detectors. docs/detection.md explains every option.
#   robusttrain fit configs/detector.yaml                       a generated demo, offline
#   robusttrain fit configs/detector.yaml options.data=FOLDER   COCO, VOC, YOLO and more
trainer: robusttrain.recipes.detector:Detector

options:
  data: null
  model: fcos           # or retinanet, faster_rcnn
  backbone: resnet18    # a timm model; on a GPU, try resnet50 with width 256 and head_depth 4
  pretrained: true      # the backbone's weights; or coco (torchvision's detector), a file, false
  width: 96             # channels of the feature pyramid and the heads
  head_depth: 2
  image_size: null      # the longer side; null takes the images' own, up to 512
  augment:
    flip: 0.5           # set 0 where left and right differ, as in text
    vertical_flip: 0.0  # set 0.5 for microscopy and aerial views
    color: 0.5
    zoom_out: 0.2
    iou_crop: 0.2
    scales: [0.8, 0.9, 1.0, 1.1, 1.2]
    strong_until: 0.75  # after this fraction of the run, only the flips are applied

train:
  epochs: 30
  batch_size: 8
  channels_last: true

optim:
  name: adamw
  lr: 0.002             # for timm's ResNets; 0.0002 suits ConvNeXt, and pretrained: coco
  weight_decay: 0.05
  schedule: cosine
  clip_norm: 10
  ema_decay: 0.998
