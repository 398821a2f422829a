"""The Responses API, whose items are messages, reasoning, calls and outputs."""
