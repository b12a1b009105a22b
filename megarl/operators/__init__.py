"""Arithmetic that the learners and the engines share: the gated delta rule, and attention with sinks. Internal."""
