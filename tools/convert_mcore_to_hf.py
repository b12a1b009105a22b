#!/usr/bin/env python3
"""Convert a Megatron folder or a training checkpoint to a Hugging Face model.

tools/convert_mcore_to_hf.py --mcore-path DIR --output DIR [--verify]
"""

from megarl.cli import convert

if __name__ == "__main__":
    convert.main(convert.mcore_to_hf)
