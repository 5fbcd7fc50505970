"""Changes to a table that a user asks for: new episodes, and new values of columns."""
