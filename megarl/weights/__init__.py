"""Where every weight lives in each trainer rank, engine rank and file.

Loading, export and sync all intersect two such layouts, and copy. Internal.
"""
