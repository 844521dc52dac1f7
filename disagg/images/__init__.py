"""Turns the pictures that clients send into a vision tower's inputs and a prompt's tokens, without torch.

A *picture* is what a client sends. A *tile* is one input of the tower, and an `Image` is its place in a
prompt. Most families make one tile of a picture; Idefics3 makes several.
"""
