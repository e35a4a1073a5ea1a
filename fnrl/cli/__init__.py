"""The `fnrl` command: parsing and printing only."""
