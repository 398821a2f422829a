"""The grammar of Responses API items. Nothing here does I/O."""
