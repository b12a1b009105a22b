"""Worker processes, and typed calls to the objects that live in them. Internal."""
