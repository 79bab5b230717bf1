-- The first key is only there for a proxy to route the script by.

table.remove(keys, 1)
