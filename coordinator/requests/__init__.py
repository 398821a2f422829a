"""What one run sends, and what it can tell of what was sent. Pure, like the core.

cursor       a run's place in its session, for every way in
coverage     from what the run had and what the model got, to a verdict
reuse        replay only what is new since the last request
swapping     a newer window in place of the one that the run read
sizing       how large a request is, and how large it may be
sdk          the habits of the Agents SDK, which it imports nothing of
shortening   the last resort
"""
