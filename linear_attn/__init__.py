"""Recurrent layers with explicit state: causal convolutions, the gated delta rule and Mamba-2.

The modules `reference`, `chunked`, `native` and `triton` each give `causal_conv`, `gated_conv`,
`gated_delta` and `mamba2`, with the signatures and the meaning that `reference` documents.
"""
