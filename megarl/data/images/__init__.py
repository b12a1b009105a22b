"""Images: reading them from rows and observations, storing them by content, and the model's processor for them."""
