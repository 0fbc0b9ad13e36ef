"""From a JAX program to the plan that chips execute.

`frontend` needs JAX and runs only in the `worker` process, which `process` starts and replaces.
"""
