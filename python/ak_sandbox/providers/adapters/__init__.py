"""Thin adapters over the vendors' SDKs. They carry requests and decide nothing."""
