"""The learner: its interface, what every back end shares, and the back ends. Internal."""
