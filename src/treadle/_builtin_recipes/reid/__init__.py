"""Re-identification: embeddings by which images of one person, animal or vehicle find each other."""
