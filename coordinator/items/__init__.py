"""Envelopes, and which of them go together. Grammars make them, and the core reads them."""
