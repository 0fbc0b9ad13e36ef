"""A plugin for XLA's PJRT C API, written in Python. It stands where libtpu would, and imports no
framework. `plugin.library_path` makes it, and every entry only translates to a request of the pod.
"""
