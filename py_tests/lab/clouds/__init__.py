"""Stand-ins for E2B, Daytona and SSM on loopback, for their real SDKs. They really run the commands.

Their behaviour follows the SDKs and the vendors' published server code, not the live services.
"""
