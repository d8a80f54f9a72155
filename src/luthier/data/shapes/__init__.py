"""What the fields of a row mean."""
