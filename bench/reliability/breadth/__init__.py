"""Small losses and networks from RL papers, written in plain PyTorch with no thought of fnrl."""
