"""What release 0.1.0 exposes and stores ("format 1"), which every later build must accept.

The JSON in format-1/ was written by that release, through record.py. Do not edit it to make a test pass.
"""
