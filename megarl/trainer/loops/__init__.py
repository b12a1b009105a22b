"""What the loop trains on, and how: RL, a replay or supervised fine-tuning."""
