# Seven kinds of animals in aquarium photos, with YOLO labels.
#   treadle train examples/aquarium.yaml PATH/TO/aquarium --out runs/aquarium
recipe: detect
effort: best
