"""Recurrent layers with explicit state: the causal convolution, the gated delta rule and Mamba-2.

The modules `reference`, `chunked`, `native` and `triton` each give `causal_conv`, `gated_delta` and
`mamba2`, with the signatures and the meaning that `reference` documents.
"""
