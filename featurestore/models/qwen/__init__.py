"""The original Qwen-7B and Qwen-VL, on transformers' Qwen2 and CLIP layers, with no remote code."""
