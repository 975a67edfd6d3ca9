"""What differs on the `queue` flavor, where agents and workers are separate processes."""
