"""Does a gang run in its cells or borrow, and who must go?"""
