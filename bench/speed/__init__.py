"""How fast fnrl is."""
