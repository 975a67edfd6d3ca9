"""A request's course from the manager to a provider, on every broker flavor."""
