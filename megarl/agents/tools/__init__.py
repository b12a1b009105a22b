"""Tools, interactions and programs, and the processes that run them."""
