"""What the adapters share for frameworks that own their history. It imports no framework."""
