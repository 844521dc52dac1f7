"""Adapters and new weights as bundles: files named by their content, and pulled between processes."""
