"""Each holder's layout, as a pure function of the architecture, parallel sizes and rank."""
