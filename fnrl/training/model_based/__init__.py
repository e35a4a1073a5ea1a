"""The loop of MBPO and TOM, and the fitting and weighing that it does between updates."""
