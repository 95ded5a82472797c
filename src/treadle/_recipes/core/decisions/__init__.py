"""From a classifier's logits to calibrated probabilities, and from those to predicted classes.

Start reading at `mixin.py`:

    `task.py`         What is classified: the classes, their shares and the positive one.
    `settings.py`     The keys that the user can give, such as `target_recall=0.8`.
    `scaling.py`      Fitting a scale and biases to the validation logits.
    `roc.py`          A class's ROC curve on the validation split, on which its threshold is chosen.
    `calibration.py`  Those two together, as a run stores them.
    `rule.py`         Applying a decision rule.
    `choosing.py`     Choosing the rule from the settings and the calibration.
    `scores.py`       Scoring probabilities and decisions.
    `writer.py`       The CSV file of `treadle predict` for a user's recipe.
"""
