"""From a chat to the text that its template writes, and the answers in that text."""
