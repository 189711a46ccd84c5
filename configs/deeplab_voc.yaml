# DeepLabV3+ on Pascal VOC 2012, with the usual published settings. NOT YET REPRODUCED here.
#
#   robusttrain fit configs/deeplab_voc.yaml options.data=VOCdevkit/VOC2012
#
# Published results train on the 10,582 images that include SBD's masks. Those are used when
# SegmentationClassAug/ and ImageSets/Segmentation/train_aug.txt are there.
trainer: robusttrain.recipes.deeplab:DeepLab

options:
  data: VOCdevkit/VOC2012
  label_map: voc
  backbone: resnet101
  output_stride: 16
  image_size: 512
  resize: false
  scale_range: [0.5, 2.0]
  color_jitter: 0
  loss: ce

train:
  steps: 30000
  batch_size: 16
  channels_last: true

optim:
  name: sgd
  lr: 0.07             # 0.007 for the backbone
  lr_multipliers: {backbone: 0.1}
  momentum: 0.9
  weight_decay: 0.0001
  schedule: poly
  poly_power: 0.9
