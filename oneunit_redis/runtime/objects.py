"""A quick way to make the objects of which there is one for each job or event."""

new_object = object.__new__
"""Makes an object without running its `__init__`, in half the time. The caller must set every attribute."""
