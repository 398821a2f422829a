"""Envelopes, and which of them go together. Dialects make them, and the core reads them."""
