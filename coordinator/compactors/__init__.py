"""The built-in compactors, and what any compactor must do."""
