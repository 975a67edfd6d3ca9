"""The host's config: our keys in it, its profiles, its start-up checks and its provider factory."""
