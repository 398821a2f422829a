"""What recorded agent sessions would cost, and how much the model would have had to forget."""
