"""Chat templates. What a template can write is found by rendering small conversations, never from a model's name."""
