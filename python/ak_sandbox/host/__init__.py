"""The only code that touches the private names of `agentkernel`.

`compat_check` lists what is touched, and `activation` checks that list before it changes anything.
"""
