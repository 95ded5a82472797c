"""Cross-validation: `folds=K`. Start reading at `training.py`.

- A fold is an ordinary run, whose test split is the part of the data that it holds out.
- Out-of-fold scores are those of all held-out parts together, each sample predicted by the fold that held it out.
- The ensemble is the folds' models together. It predicts new data, and the data's own test split.
"""
