"""The shapes of items on each API: how they make envelopes, and what is valid to send.

    envelopes, encoding      from an item to an entry, whatever its grammar
    responses/, chat, anthropic   each API's rules; `windows.replay` picks among them
    payloads, clipping       the text inside an item, and shorter copies of it
    windows                  a valid window to send, or to keep as a checkpoint

Nothing here does I/O.
"""
