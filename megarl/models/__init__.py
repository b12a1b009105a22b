"""What each model is made of: its layers, blocks and tensors. It needs no torch. Internal."""
