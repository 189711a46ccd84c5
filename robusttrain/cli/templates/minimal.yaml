trainer: trainer:MyTrainer     # module:Class, found beside this file

options:                       # MyTrainer.Options
  image_size: 32
  width: 32

train:
  steps: 300
  batch_size: 32               # over all devices: run.devices=2 gives the same result

optim:
  name: adamw
  lr: 0.003
