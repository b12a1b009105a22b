"""RL post-training for language models on Megatron-Core, SGLang and Ray."""
