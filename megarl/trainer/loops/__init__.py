"""The built-in loops, each of which drives a session: RL, a replay of saved rollouts, SFT, pairs and evaluation."""
