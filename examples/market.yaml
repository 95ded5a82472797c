# The settings that are usual in papers on Market-1501. They need a GPU, and have not been run to the end.
#   treadle train examples/market.yaml PATH/TO/Market-1501 --out runs/market
recipe: reid
model: resnet50
image_size: 256
aspect: 0.5
last_stride: 1
stages: 1
erase: 0.5
flip_test: false
freeze: 0
freeze_bn: false
optimizer: adam
lr: 3.5e-4
backbone_lr_factor: 1
weight_decay: 5e-4
batch_size: 64
epochs: 120
schedule: milestones
milestones: [40, 90]
warmup: 0.08  # about 2,000 steps
val_share: 0.05
