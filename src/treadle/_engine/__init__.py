"""The training loop, and the session, plan and state that it works on. Start reading at `loop.py`."""
