"""Tensor environments, the Gymnasium bridge and space encodings."""
