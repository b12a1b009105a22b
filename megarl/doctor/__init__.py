"""`megarl doctor`: finding out, before a real run, what would make it fail."""
