"""The keys, versions and migrations of all stored files, as functions of plain dictionaries."""
