#!/usr/bin/env python3
"""Convert a Hugging Face model to Megatron's distributed format.

tools/convert_hf_to_mcore.py --hf-path MODEL --output DIR [--verify]
"""

from megarl.cli import convert

if __name__ == "__main__":
    convert.main(convert.hf_to_mcore)
