"""The maths: small pure functions of tensors."""
