# Street scenes in 11 classes.
#   treadle train examples/camvid.yaml PATH/TO/camvid --out runs/camvid
recipe: segment
classes: [sky, building, pole, road, pavement, tree, sign, fence, car, pedestrian, bicyclist]
ignore: [11]
