"""Checking that a job of the user's resumes exactly."""
