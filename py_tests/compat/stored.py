"""The deployment in which the stored data was made, and is opened again."""

from compat.surface import gateway_profile

CONVERSATION = "conversation-1"
CENTURY = 100 * 365 * 24 * 3600


def profiles(local, url, cache):
    """`default` keeps a recorded session from ever being idle, and `brief` does the opposite."""
    return {
        "default": gateway_profile(local, url, cache) | {"idle_timeout": CENTURY},
        "brief": local.profile() | {"idle_timeout": 1},
    }


def container_profile():
    return {"type": "docker", "idle_timeout": 600, "docker": {"image": "ak-lab/full"}}
