"""Publishing the trainer's weights to the engines, and deciding who holds device memory when. Internal."""
