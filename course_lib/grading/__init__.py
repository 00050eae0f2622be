"""What `python -m course_lib grade` is made of, in the order in which it is used.

`files` and `zips` list what was handed in, and `contents` says which lesson or assignment each file
is. `learners` and `platforms` say whose it is, and `choosing` picks the copy to mark. `marking` and
`assignments` run it. `classroom` takes a class through all of that. `tables`, `spreadsheet` and
`pages` report the results, and `outputs` saves them.
"""
