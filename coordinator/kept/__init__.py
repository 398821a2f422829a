"""Pure: which of the user's words, and of the names that tools touched, outlive their items."""
