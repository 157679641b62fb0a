"""The home and storage directories, and the cache of prepared datasets in them."""
