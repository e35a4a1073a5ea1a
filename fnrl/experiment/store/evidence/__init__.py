"""What a run keeps of the user's code, by which an edit is noticed."""
