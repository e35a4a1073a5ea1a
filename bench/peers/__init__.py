"""The libraries that fnrl is measured against, each in a virtual environment of its own."""
