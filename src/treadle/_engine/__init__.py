"""The loop and its parts. Start reading at `trainer.py`."""
