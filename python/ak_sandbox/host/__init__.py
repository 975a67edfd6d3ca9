"""Everything that touches the internals of `agentkernel`, one seam a file.

`seams` lists what is touched, and `activation` checks that list before it changes anything.
"""
