"""Unmodified vLLM 0.35.0 on any CPU, with the GPU's weight layout. Nothing here is used on a GPU.

vLLM's own CPU platform needs a build of its own, and repacks weights. Its scheduler, prefix cache, models and
tensor-parallel layers all run as they are here, and plain torch takes the place of its compiled operators.
"""
