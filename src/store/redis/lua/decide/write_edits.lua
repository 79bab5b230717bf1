-- Each changed budget is written once.

write_edits()
