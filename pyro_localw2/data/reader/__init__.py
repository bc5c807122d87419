"""The steps of `read_table`. Importing them imports pandas, so only a call does."""
