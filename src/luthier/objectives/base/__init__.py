"""What objectives are made of: their base classes, and the scoring of given answers."""
