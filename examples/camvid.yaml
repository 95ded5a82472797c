# Street scenes in 11 classes. Chosen on the validation split.
#   treadle train examples/camvid.yaml PATH/TO/camvid --out runs/camvid
recipe: segment
classes: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
ignore: [11]
model: resnet50
freeze: 1  # only the decoder learns
image_size: 160
epochs: 11
validate_every: 4
flip_test: true
