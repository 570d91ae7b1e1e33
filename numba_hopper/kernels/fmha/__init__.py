"""Fused multi-head attention: the FlashAttention forward pass, and decoding against a KV cache."""
