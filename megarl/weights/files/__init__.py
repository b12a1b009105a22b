"""Weights on a disk, in Hugging Face's format and Megatron's."""
