"""From a recipe to a `Job`: all that can be checked before a worker starts."""
