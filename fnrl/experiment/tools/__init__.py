"""What examines an algorithm or an environment: the profile and the environment check."""
