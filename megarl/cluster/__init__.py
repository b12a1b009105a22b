"""Worker processes, and typed calls to the objects that live in them. The only package that imports Ray."""
