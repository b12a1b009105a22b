"""The built-in loops, each a client of a session: RL, a replay of saved rollouts, SFT and evaluation."""
