# What the in-memory workloads share. Every guard is at its default.
train: {steps: 1000000, batch_size: 8, sync_bn: false, channels_last: true}
optim: {name: adamw, lr: 0.001}
data: {workers: 0}
