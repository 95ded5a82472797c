# The settings that are usual in papers on Potsdam and Vaihingen. They need a GPU, and have not been run to the end.
#   treadle train examples/isprs.yaml PATH/TO/Vaihingen --out runs/vaihingen
recipe: segment
preset: isprs
model: resnet34
decoder: unet
image_size: 512
any_way_up: true
focus: 0
class_weights: balanced
freeze: 0
freeze_bn: false
optimizer: adam
lr: 5e-4
backbone_lr_factor: 1
weight_decay: 2e-4
batch_size: 16
epochs: 200
schedule: polynomial
warmup: 0
monitor: f1
patience: 10
