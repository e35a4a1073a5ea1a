"""A small compiler from one member's phase to a C++ loop over members."""
