"""Files on their way between people and sandboxes."""
