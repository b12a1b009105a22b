"""The Ray back end of the cluster. This is the only package that imports Ray."""
