# Animals in aquarium photos, with YOLO labels: treadle train examples/aquarium.yaml aquarium
recipe: detect
effort: best
