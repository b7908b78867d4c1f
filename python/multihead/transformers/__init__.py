"""Importing this module registers ``attn_implementation="multihead"`` with transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from multihead.transformers._attention import attention_forward, attention_options
from multihead.transformers._mask import make_mask

__all__ = ["attention_forward", "attention_options", "make_mask"]

AttentionInterface.register("multihead", attention_forward)
# Without a mask function of the same name, transformers would pass no mask at all.
AttentionMaskInterface.register("multihead", make_mask)
