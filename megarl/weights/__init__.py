"""One map of where every weight lives. Loading, export and sync all intersect two layouts and copy. Internal."""
