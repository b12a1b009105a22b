"""Finding data files, and reading each format as plain records."""
