"""Of epochs with the same score, the one with the lower loss has the best weights."""

from treadle._scoring.best_tracker import BestTracker


def test_a_tie_goes_to_the_lower_loss_and_a_loss_alone_wins_nothing():
    tracker = BestTracker("val/accuracy", {"accuracy": True})
    history = []
    for step, (accuracy, loss) in enumerate([(0.9, 0.5), (0.9, 0.4), (0.8, 0.1), (0.9, 0.45), (0.9, 0.4)]):
        history.append({"epoch": step, "step": step, "val/accuracy": accuracy, "val/loss": loss})
        assert bool(tracker.update_best(history)) == (step < 2)
    assert tracker.best["val/accuracy"]["step"] == 1
