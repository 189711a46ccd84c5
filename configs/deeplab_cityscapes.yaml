# DeepLabV3+ on Cityscapes, with the usual published settings. NOT YET REPRODUCED here.
#
#   robusttrain fit configs/deeplab_cityscapes.yaml options.data=cityscapes
#
# The folder holds leftImg8bit/ and gtFine/ as they are downloaded: ids need no converting.
trainer: robusttrain.recipes.deeplab:DeepLab

options:
  data: cityscapes
  backbone: resnet101
  output_stride: 16
  image_size: 768
  resize: false
  tile_size: 2048      # each validation image is scored whole
  scale_range: [0.5, 2.0]
  color_jitter: 0.4
  loss: ce

train:
  steps: 90000
  batch_size: 8
  channels_last: true

optim:
  name: sgd
  lr: 0.1
  lr_multipliers: {backbone: 0.1}
  momentum: 0.9
  weight_decay: 0.0001
  schedule: poly
  poly_power: 0.9
