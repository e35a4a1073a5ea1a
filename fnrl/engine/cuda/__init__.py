"""What only a GPU needs: CUDA graphs, and finding devices and their memory."""
