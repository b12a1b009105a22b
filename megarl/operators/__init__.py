"""Arithmetic that learners and engines share, such as the gated delta rule and image features. Internal."""
