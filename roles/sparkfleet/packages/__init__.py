"""A stack's packages on the controller: archives, the index, locks, wheelhouses and the cache."""
