"""What the soak and its application agree on. Times are in seconds."""

USERS = 20
PROFILES = ("bubblewrap", "docker")
CALL_LIMIT = 20
INSTALL_LIMIT = 60
IDLE_TIMEOUT = 20
# A call may wait for a redelivery, a restore and a turn to install, each under a limit of its own.
HANG_SECONDS = 300
# Longer than a user ever stays away, and short enough to wait for at the end.
RETAIN = 150

FAILURES = {
    "hung": "Calls that hung",
    "wrong": "Wrong answers, or another user's",
    "twice": "Commands that ran twice",
    "leaked": "Secrets that were seen, or were another profile's",
    "misrecorded": "Sandboxes whose packages were not their record's",
    "forbidden": "Sandboxes with a revoked, flagged or too young release",
    "lost": "Files or packages that were lost",
    "untyped": "Errors that are not typed",
    "unexplained": "Errors that no fault explains",
}

# The package that is revoked now and then. The file of that name is there only while it is.
REVOKED = "lab-recalled"
# The file that lists the sandboxes which a fault has removed.
REMOVED = "removed"


def secret_of(profile):
    return f"s3cret-of-{profile}-0123456789"
