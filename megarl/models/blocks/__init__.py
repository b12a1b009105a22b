"""The blocks that layers are made of. `base.py` lists what a block must be able to say about itself."""
