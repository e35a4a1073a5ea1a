"""One file for each algorithm: settings, state, phases and their order."""
