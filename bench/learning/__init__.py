"""The returns that fnrl reaches."""
