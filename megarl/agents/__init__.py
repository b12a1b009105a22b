"""Episodes: how a prompt becomes a trajectory."""
