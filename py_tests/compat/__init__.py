"""What released builds expose and store, which every later build must accept.

format-1/ was written by commit 35a6172, and format-2/ by commit f30e37f through record.py. Do not edit
either to make a test pass.
"""
