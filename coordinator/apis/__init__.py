"""What a native turn needs of each API: how to send a request, and how to read the reply."""
