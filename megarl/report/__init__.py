"""Finding trouble in a run, and rendering run folders as one self-contained HTML page. Internal."""
