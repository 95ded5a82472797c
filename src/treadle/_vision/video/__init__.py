"""Reading and writing video with PyAV, which is imported only when a video is opened."""
