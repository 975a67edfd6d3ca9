"""The operator's config once it is loaded: what it means, what is wrong with it, and what is started from it."""
