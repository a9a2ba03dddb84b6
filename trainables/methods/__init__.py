"""The ordinal methods: output heads, losses, and the table that combines them under a name."""
