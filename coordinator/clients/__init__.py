"""What we need to know of a user's client and its errors, whichever API it speaks."""
