"""Reading and checking users' files, and writing without overwriting.

`labels` opens every format as one `dataset.Dataset`. `selection` and `maps` match its classes to a
model's, and `checks` decides whether annotations and results are sound. Errors are `ValueError`s
that name the file, the record and the field.
"""
