"""Search over a session's originals, and the two tools that bring them back to the model."""
