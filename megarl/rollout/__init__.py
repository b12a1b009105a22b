"""Generation: one token-in, token-out interface, its engines, and the router over their replicas. Internal."""
