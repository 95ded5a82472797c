"""`treadle.verify`: checking that the user's training job is reproducible, and resumes bit for bit."""
