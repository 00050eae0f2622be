"""Changes to the notebooks' solutions, in a module for each lesson and by the exercise's name.

A mistake is (old text, new text, a part of the hint that it must get). Another right answer is
(old text, new text). If the old text is None, the new one is the whole answer.
"""
