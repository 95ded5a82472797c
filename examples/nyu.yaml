# TriHorn-Net's published size and settings. They need a GPU, and have not been run to the end.
#   treadle train examples/nyu.yaml PATH/TO/nyu --out runs/nyu
recipe: handpose
model: trihorn
image_size: 128
optimizer: adam
lr: 1e-3
weight_decay: 2e-5
batch_size: 32
epochs: 40
warmup: 0
precision: fp16
val_share: 0.03
