"""What agents and workers that are separate processes send each other, and keep in their response store."""
