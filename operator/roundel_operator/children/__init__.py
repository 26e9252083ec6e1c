"""The objects that a job owns, as plain dicts: a template may hold fields that the Python client has never seen."""
