"""Built code on disk. It is loaded only if whole and the user's own, and its size is capped."""
