# Fine-tune DeepLabV3+ on your own images and masks:
#
#   robusttrain check configs/deeplab.yaml options.data=FOLDER    # see how they are read
#   robusttrain fit   configs/deeplab.yaml options.data=FOLDER
#
# Without options.data it learns a small generated set, offline.
# docs/segmentation.md explains every option, and docs/data.md the layouts that are read.
trainer: robusttrain.recipes.deeplab:DeepLab

options:
  data: null
  backbone: resnet18   # any timm model that dilates; resnet50 is the usual choice on a GPU
  pretrained: true     # ImageNet weights from the hub; or a file; or false
  output_stride: 16    # 8 gives finer masks, for about three times the work
  image_size: auto     # the side of a training crop: your images' shorter side, up to 512
  resize: true         # false keeps their own scale: for large aerial or microscope images
  flip: horizontal     # `any` adds vertical flips and quarter turns, as for aerial images
  loss: ce+dice        # Dice gives small classes more weight

train:
  epochs: 40           # with under a hundred images, give train.steps=1000 instead
  batch_size: 8        # over all devices
  channels_last: true

optim:
  name: adamw
  lr: 0.001
  lr_multipliers: {backbone: 0.5}
  schedule: cosine
  ema_decay: 0.99      # a steadier score from run to run
