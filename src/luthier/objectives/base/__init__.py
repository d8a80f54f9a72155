"""What objectives are made of: their base classes, rollouts, and the scoring of given answers."""
