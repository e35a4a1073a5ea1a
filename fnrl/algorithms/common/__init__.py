"""What the algorithms call: shared steps, and the parts that can be added to one."""
