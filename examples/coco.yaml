# The settings that are usual in papers on COCO's people. They need a GPU, and have not been run to the end.
#   treadle train examples/coco.yaml PATH/TO/coco --out runs/coco
recipe: keypoints
model: resnet50
decoder: deconv
image_size: 256
aspect: 0.75
loss: mse
joint_weights: {wrist: 1.5, ankle: 1.5, elbow: 1.2, knee: 1.2}
rotate: 80
zoom: 1.5
half_body: 0.3
flip_test: true
freeze: 0
freeze_bn: false
optimizer: adam
lr: 1e-3
backbone_lr_factor: 1
weight_decay: 0
batch_size: 128
epochs: 140
schedule: milestones
milestones: [90, 120]
warmup: 0
monitor: ap
