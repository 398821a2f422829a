"""What one run sends, and what it can tell of what was sent. Pure, like the core.

compiling    from a run's entries to a request: start here
cursor       a run's place in its session, for every way in
windows      a valid window on any API, to send or to keep as a checkpoint
levels       a history in another API's items, or in a plainer form
repairs      which levels to try after a refusal
swapping     a newer window in place of the one that the run read
sizing       how large a request is, and how large it may be
shortening   the last resort, with `clipping`
too_large    what to try after a refusal for size
coverage     from what the run had and what the model got, to a verdict
deletions    what a run may no longer send
sdk          the habits of the Agents SDK, which it imports nothing of
"""
