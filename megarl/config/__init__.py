"""The recipe: its typed schema, and how it is read from YAML and the command line. Internal."""
