# 2,000 rendered frames of ten made-up subjects: see synthetic_hands.py.
#   treadle train examples/synthetic-hands.yaml hands --out runs/hands
recipe: handpose
epochs: 8
rotate: 30
validate_every: 2
