"""What recorded agent sessions would cost, and how much the model would have had to forget.

The replay assumes these:

- A token is 3.6 characters, and a block 34 tokens more. Instructions take 3,000 tokens.
- A summary is a third of its request, up to 2,500 tokens. It takes no time and holds no name of the
  history, so short steps are overstated for all sides that summarise.
- Each session starts with an empty cache. OpenAI's lasts a day, which favours long requests, and
  Anthropic's five minutes unless a marker asks for an hour.
- No recall call or second read is made or billed, which favours every side that forgets.
- LangChain's default summarises only the last 4,000 tokens, and makes no call if they hold no user
  message. It gets that saving, and the lost summary does not count against it.
- The times of `coding` and of the `swe` sessions are made up, at 4 s an item.
- There are no thinking tokens and no images, and no request is refused.
"""
