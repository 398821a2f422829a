"""The one call to a model, and each way in to it."""
