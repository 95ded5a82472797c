"""Making a trained model narrower, by removing whole channels."""
