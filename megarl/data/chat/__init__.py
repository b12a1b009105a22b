"""Chat templates. What a template can do is found by rendering small probe conversations, never from a model's name."""
